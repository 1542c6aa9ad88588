//! Statements that are too large for the server's `statement_timeout`.

use shardgate_test_rig::Postgres;

use crate::postgres::into_table;

const ROWS: usize = 600;

/// A server on which a statement cannot write more than 250 rows to a table with the trigger `slow`.
fn impatient_server() -> Postgres {
    let postgres = Postgres::started();
    postgres.query(
        "CREATE TABLE t (id int); \
         CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.004); RETURN NEW; END'; \
         ALTER DATABASE postgres SET statement_timeout = '1s'",
    );
    postgres
}

fn slow_down(postgres: &Postgres, table: &str) {
    postgres.query(&format!(
        "CREATE TRIGGER slow BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION slow()"
    ));
}

#[test]
fn a_copy_that_timed_out_is_repeated_with_fewer_rows() {
    let postgres = impatient_server();
    slow_down(&postgres, "t");
    let lines: Vec<_> = (0..ROWS).map(|id| format!(r#"{{"id":{id}}}"#)).collect();
    let mut rig = into_table(&postgres, &lines.iter().map(|line| &**line).collect::<Vec<_>>());
    let worker = rig.start();
    postgres.wait_for("t", ROWS);
    assert_eq!(
        postgres.query("SELECT count(*), count(DISTINCT id) FROM t"),
        [format!("{ROWS}|{ROWS}")]
    );
    worker.wait_for_log("the next has fewer rows");
}

#[test]
fn dead_letters_that_timed_out_are_repeated_with_fewer_rows() {
    let postgres = impatient_server();
    postgres.query(
        "CREATE TABLE letters (id bigserial, created_at timestamptz DEFAULT now(), pipeline text, stream text, \
         split text, position text, reason text, key bytea, value bytea, headers jsonb, details jsonb)",
    );
    slow_down(&postgres, "letters");
    let mut rig = into_table(&postgres, &["no JSON"; ROWS]);
    let _worker = rig.start();
    postgres.wait_for("letters", ROWS);
    assert_eq!(
        postgres.query("SELECT count(*), count(DISTINCT position) FROM letters"),
        [format!("{ROWS}|{ROWS}")]
    );
}
