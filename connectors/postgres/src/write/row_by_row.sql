#variable_conflict use_column
-- Writes rows in order, and skips those that the server refuses.
--
-- Each subtransaction takes a transaction id, so there is not one for each row. A run of rows shares one.
-- After an error, the rows before the refused row are written again.
<<shardgate>>
DECLARE
  input refcursor := 'shardgate_rows';
  output refcursor := 'shardgate_refusals';
  shapes int[];
  cells bytea[];
  is_refused boolean[];
  run_start int := 1;
  run_end int;
  place int;
  base int;
  -- The column whose value is being read, or -1 during the statement.
  stage int;
  context text;
  index_name text;
  places int[];
  stages int[];
  codes text[];
  messages text[];
  index_names text[];
  were_raised boolean[];
  {variables}
BEGIN
  FETCH input INTO shapes, cells;
  CLOSE input;
  is_refused := array_fill(false, ARRAY[cardinality(shapes)]);
  run_end := cardinality(shapes);
  WHILE run_start <= cardinality(shapes) LOOP
    BEGIN
      FOR each_place IN run_start..run_end LOOP
        CONTINUE WHEN is_refused[each_place];
        place := each_place;
        base := (place - 1) * {width};
        CASE shapes[place] {statements} END CASE;
      END LOOP;
      run_start := run_end + 1;
      run_end := cardinality(shapes);
    EXCEPTION WHEN OTHERS THEN
      IF SQLSTATE LIKE ANY ('{server_errors}'::text[]) THEN
        RAISE;
      END IF;
      GET STACKED DIAGNOSTICS context = PG_EXCEPTION_CONTEXT, index_name = CONSTRAINT_NAME;
      is_refused[place] := true;
      places := array_append(places, place);
      stages := array_append(stages, stage);
      codes := array_append(codes, SQLSTATE);
      messages := array_append(messages, SQLERRM);
      index_names := array_append(index_names, index_name);
      were_raised := array_append(were_raised, split_part(context, E'\n', 1) LIKE '% RAISE');
      run_end := place - 1;
    END;
  END LOOP;
  OPEN output FOR SELECT * FROM unnest(places, stages, codes, messages, index_names, were_raised);
END
