//! A PostgreSQL that loses what it has committed, or has a fault of its own.

use serde_json::json;
use shardgate_test_rig::{Postgres, Proxy, Rig, wait_until};

use crate::local::append;
use crate::postgres::into_table;

fn add(rig: &Rig, ids: std::ops::Range<usize>) {
    let lines: String = ids.map(|id| format!("{{\"id\":{id}}}\n")).collect();
    append(&rig.folder().join("in.jsonl"), &lines);
}

fn assert_each_once(postgres: &Postgres, count: usize) {
    postgres.wait_for("(SELECT DISTINCT id FROM t) ids", count);
    assert_eq!(postgres.count("t"), count);
}

#[test]
fn a_restore_under_a_running_worker_loses_no_row() {
    let postgres = Postgres::started();
    postgres.query("CREATE TABLE t (id int)");
    let mut rig = into_table(&postgres, &[]);
    let dump = rig.folder().join("dump").display().to_string();
    let _worker = rig.start();
    add(&rig, 0..100);
    assert_each_once(&postgres, 100);
    assert!(postgres.run_client("pg_dump", &["--format=custom", "--file", &dump]));

    // The first restore finds the task idle, and the second busy.
    for (end, end_after) in [(200, 200), (200, 300)] {
        add(&rig, postgres.count("t")..end);
        assert_each_once(&postgres, end);
        // It can deadlock with the task, and the server then ends one of the two.
        wait_until("the restore has won its locks", || {
            postgres.run_client("pg_restore", &["--clean", "--single-transaction", &dump])
        });
        add(&rig, end..end_after);
        assert_each_once(&postgres, end_after);
    }
}

#[test]
fn after_a_failover_no_checkpoint_is_read_from_the_old_server() {
    let primary = Postgres::started();
    primary.query("CREATE TABLE t (id int)");
    let (standby, name) = (primary.standby(), Proxy::start(&format!("127.0.0.1:{}", primary.port)));
    let mut rig = into_table(&primary, &[]);
    rig.sink(json!({ "url": format!("postgres://admin@{}/postgres", name.address) }));
    let worker = rig.start();
    add(&rig, 0..100);
    assert_each_once(&standby, 100);

    standby.query("SELECT pg_promote()");
    // The new primary lacks these commits.
    for id in 100..110 {
        add(&rig, id..id + 1);
        assert_each_once(&primary, id + 1);
    }
    name.redirect(&format!("127.0.0.1:{}", standby.port));
    primary.query("ALTER SYSTEM SET default_transaction_read_only = on");
    primary.query("SELECT pg_reload_conf()");
    add(&rig, 110..200);
    assert_each_once(&standby, 200);

    let restarts = worker.metric("task_restarts_total");
    standby.query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'shardgate'");
    add(&rig, 200..300);
    assert_each_once(&standby, 300);
    assert!(worker.metric("task_restarts_total") > restarts);
}

#[test]
fn an_unlogged_table_or_partition_is_refused_until_it_is_logged() {
    let postgres = Postgres::started();
    for (create, unlogged) in [
        ("CREATE UNLOGGED TABLE t (id int)", "t"),
        (
            "CREATE TABLE t (id int) PARTITION BY LIST (id); CREATE UNLOGGED TABLE part PARTITION OF t DEFAULT",
            "part",
        ),
    ] {
        postgres.query(&format!("DROP TABLE IF EXISTS t; {create}"));
        let mut rig = into_table(&postgres, &[r#"{"id":1}"#]);
        let remedy = format!("ALTER TABLE {unlogged} SET LOGGED");
        rig.tool("check", &[]).expect(1, &[&remedy]);
        let worker = rig.start();
        worker.wait_for_log(&remedy);
        assert_eq!(postgres.count("t"), 0);
        postgres.query(&remedy);
        postgres.wait_for("t", 1);
    }
}

#[test]
fn a_sequence_that_is_exhausted_or_behind_makes_no_dead_letter() {
    let postgres = Postgres::started();
    for (fault, words) in [
        ("SELECT setval('t_n_seq', 2147483647)", "reached maximum value"),
        (
            "ALTER SEQUENCE t_n_seq AS bigint; SELECT setval('t_n_seq', 2147483647)",
            "the default of the column",
        ),
        ("INSERT INTO t (n) SELECT generate_series(1, 1000)", "Advance it with setval"),
    ] {
        postgres.query(&format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t (n serial PRIMARY KEY, id int); {fault}"
        ));
        let mut rig = into_table(&postgres, &[r#"{"id":1}"#, r#"{"id":2}"#]);
        let worker = rig.start();
        wait_until("the rows are tried", || {
            worker.log().contains(words) || postgres.count("letters") > 0
        });
        postgres.query("SELECT setval('t_n_seq', 1000)");
        assert_eq!(postgres.count("letters"), 0);
        postgres.wait_for("t WHERE id IS NOT NULL", 2);
    }
}
