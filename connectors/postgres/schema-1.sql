CREATE TABLE {schema}.shardgate_epochs (
  pipeline text,
  holder text,
  epoch bigint NOT NULL,
  PRIMARY KEY (pipeline, holder)
);
CREATE TABLE {schema}.shardgate_checkpoints (
  pipeline text,
  digest bytea,
  number bigint NOT NULL,
  key bytea NOT NULL,
  value bytea NOT NULL,
  PRIMARY KEY (pipeline, digest),
  UNIQUE (pipeline, number)
);
