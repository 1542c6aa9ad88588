CREATE TYPE mood AS ENUM ('glad', 'sad');

CREATE TABLE numbers (
  id bigint PRIMARY KEY, small smallint, whole integer, single real, double double precision, price numeric(12, 2),
  exact numeric, flag boolean, bits bit(10), note varchar(20) DEFAULT 'none', code char(3), raw bytea, state mood,
  address inet, span int4range, place point, sizes integer[], prices numeric(5, 1)[]
);

CREATE TABLE times (
  id uuid, day date, clock time, short_clock time(3), zoned timetz, local timestamp, short_local timestamp(3),
  instant timestamptz, period interval, locals timestamp[], days date[], PRIMARY KEY (id, day)
);

CREATE TABLE "Big Documents" (
  name text PRIMARY KEY, version integer NOT NULL, body text, image bytea, document jsonb, page xml, words text[],
  counts integer[], ids uuid[]
);
ALTER TABLE "Big Documents" ALTER body SET STORAGE EXTERNAL, ALTER image SET STORAGE EXTERNAL,
  ALTER document SET STORAGE EXTERNAL, ALTER page SET STORAGE EXTERNAL, ALTER words SET STORAGE EXTERNAL,
  ALTER counts SET STORAGE EXTERNAL, ALTER ids SET STORAGE EXTERNAL;

CREATE PROCEDURE add_rows(first integer, last integer) LANGUAGE sql AS $$
  INSERT INTO numbers
  SELECT 9007199254740000 + n, n % 100, n, n / 7.0, n / 7.0, n / 4.0, n + 0.1234567890123456789012345, n % 2 = 0, n::bit(10),
    CASE WHEN n % 3 > 0 THEN E'é\t\\' || n END, 'a', '\x00ff', 'sad', '10.0.0.1/8', int4range(n, n + 5), point(n, 2.5),
    ARRAY[n, NULL], '{1.5,-0.1}'
  FROM generate_series(first, last) n;
  INSERT INTO times
  SELECT md5(n::text)::uuid, date '2026-01-31' + n, '08:00:00.000001', '23:59:59.999', '08:00:00+00',
    timestamp '1969-12-31 23:59:59.999999' + n * interval '1 hour', '2026-01-31 08:00:00.123', now(),
    n * interval '1 month -3 days 04:05:06.789012', '{2026-01-31 08:00:00.123456}', '{2026-01-31,1900-01-01}'
  FROM generate_series(first, last) n;
  INSERT INTO "Big Documents"
  SELECT 'doc ' || n, 0, repeat(md5(n::text), 200), repeat(md5(n::text), 200)::bytea,
    jsonb_build_object('text', repeat('x', 5000), 'n', n + 0.10), xmlelement(name p, repeat('y', 5000)),
    array_fill('"' || n, '{900}'), array_fill(n, '{900}'), array_fill(md5(n::text)::uuid, '{200}')
  FROM generate_series(first, last, 10) n;
$$;

CALL add_rows(1, 100);
INSERT INTO numbers (id, single, double, exact, raw, sizes) VALUES (1, 'NaN', '-Infinity', 1e30, '', '{}');
INSERT INTO "Big Documents" (name, version, document) VALUES ('a null', 0, 'null'), ('no value', 0, NULL);
