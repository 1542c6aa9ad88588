//! Makes trouble for a while, and then expects the pipeline to catch up.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use shardgate_api::{Entry, ErrorKind};
use shardgate_runtime::{Edit, Offset, Place};
use tokio::time::{Instant, sleep};

use crate::log::Backup;
use crate::process::Process;
use crate::scenario::{Scenario, chance, one_of};
use crate::source::id;
use crate::store::commit;
use crate::stream::{NAME, Position};
use crate::worker::{Definition, MAX_TASKS, authority, supervise};
use crate::world::{Report, State, World, clock};

/// Longer than a freeze, a transaction's timeout, a load's deadline and a backoff together.
const CATCH_UP: Duration = Duration::from_secs(200);

const MAX_SHARDS: usize = 16;

struct Director {
    world: Arc<World>,
    workers: Vec<Arc<Process>>,
}

pub async fn direct(scenario: Scenario, is_traced: bool) -> Report {
    let world = World::new(scenario, is_traced);
    (0..fastrand::usize(..20)).for_each(|_| world.lock().stream.put(scenario.transforms.dedupes));
    if scenario.begins_in_format_1 {
        store_format_1(&mut world.lock(), scenario);
    }
    let workers = (0..scenario.workers).map(|number| start(number, &world)).collect();
    let mut director = Director { world: Arc::clone(&world), workers };
    let mut backup = None;
    for _ in 0..scenario.acts {
        if scenario.goes_back && chance(0.1) {
            match backup.take() {
                Some(backup) => director.go_back_to(backup).await,
                None => backup = Some(world.lock().log.back_up()),
            }
        }
        sleep(Duration::from_millis(fastrand::u64(..scenario.pause))).await;
        director.act(&mut world.lock());
        director.keep_house(0.5);
    }

    {
        let state = &mut *world.lock();
        state.report.note("calm", "");
        (state.is_calm, state.plan.is_running, state.plan.definition.keeps_letters) =
            (true, true, true);
        state.plan.news.notify_waiters();
    }
    // The second round shows that whoever was frozen has done no harm on waking, and that all tasks still run.
    for _ in 0..2 {
        director.catch_up().await;
        while director.workers.iter().any(|worker| worker.is_silent()) {
            sleep(Duration::from_secs(1)).await;
            director.keep_house(1.0);
        }
        (0..12).for_each(|_| world.lock().stream.put(scenario.transforms.dedupes));
    }
    std::mem::take(&mut world.lock().report)
}

/// The generation that a worker of format 1 has left. Its other entries are spelled as today's.
fn store_format_1(state: &mut State, scenario: Scenario) {
    let start = scenario.starts_at_latest.then(|| Position::Time(state.stream.now() - 3));
    let generation = json!({
        "version": 1,
        "definition": state.plan.definition.digest(),
        "tasks": state.plan.definition.tasks,
        "fencing_scope": "",
        "starts": { NAME: { "setting": "start", "position": start, "pinned_at": clock::<0>() } },
    });
    let producer = state.log.fence("generations".into());
    for phase in &["changing", "ready"][..one_of(&[1, 2, 2])] {
        let key = json!(["generation", 1, phase]).to_string();
        let entry = Entry::new(key.into_bytes(), Some(generation.to_string().into_bytes()));
        let stored =
            state.log.append(&producer, vec![entry]).and_then(|_| commit(state, &producer));
        stored.expect("nobody else has started");
    }
}

fn start(number: usize, world: &Arc<World>) -> Arc<Process> {
    let process = Process::new(format!("worker {number}"), world);
    tokio::spawn(
        process.death.clone().run_until_cancelled_owned(supervise(number, Arc::clone(&process))),
    );
    process
}

impl Director {
    /// Puts an old backup in the store's place, while the output stays. Nothing may be committed until
    /// the newest commits are back.
    async fn go_back_to(&mut self, backup: Backup) {
        let newest = {
            let state = &mut *self.world.lock();
            let mut known = state.past.epochs.iter();
            // A loss that the history does not know of cannot be noticed.
            if known.all(|(task, epoch)| backup.epoch_of(*task) >= Some(*epoch)) {
                return;
            }
            state.report.note("the store goes back in time", "");
            let newest = state.log.back_up();
            state.log.restore(backup);
            state.has_gone_back = true;
            newest
        };
        for _ in 0..fastrand::usize(1..12) {
            self.world.lock().stream.put(self.world.scenario.transforms.dedupes);
            sleep(Duration::from_millis(fastrand::u64(..2000))).await;
            self.keep_house(0.5);
        }
        let state = &mut *self.world.lock();
        state.log.restore(newest);
        state.has_gone_back = false;
        self.workers.iter().for_each(|worker| worker.crash(state));
    }

    async fn catch_up(&mut self) {
        let began = Instant::now();
        loop {
            self.keep_house(1.0);
            sleep(Duration::from_secs(1)).await;
            let state = &mut *self.world.lock();
            match state.oracle.backlog(&state.stream) {
                Err(backlog) if began.elapsed() > CATCH_UP => {
                    return state.report.judge(Err(format!("stalled: {backlog}")));
                }
                Err(_) if state.report.violation.is_none() => {}
                _ => return,
            }
        }
    }

    /// What brokers and an orchestrator do by themselves, each with the chance `zeal`.
    fn keep_house(&mut self, zeal: f64) {
        let state = &mut *self.world.lock();
        while let Some(holder) = state.log.time_out(self.world.scenario.transaction_timeout) {
            state.report.note("a transaction times out", holder);
        }
        for number in 0..self.workers.len() {
            if self.workers[number].is_silent() && chance(zeal) {
                let heir = fastrand::usize(..self.workers.len());
                if state.plan.owners.contains(&number) && !self.workers[heir].is_silent() {
                    state.report.note(
                        "a session expires",
                        format_args!("worker {number}, to worker {heir}"),
                    );
                    state.plan.owners =
                        state.plan.owners.map(|owner| if owner == number { heir } else { owner });
                    state.plan.news.notify_waiters();
                }
            }
            if self.workers[number].death.is_cancelled() && chance(zeal) {
                self.workers[number] = start(number, &self.world);
            }
        }
    }

    fn act(&self, state: &mut State) {
        let (scenario, has_room) = (self.world.scenario, state.stream.shards.len() < MAX_SHARDS);
        let worker = &self.workers[fastrand::usize(..self.workers.len())];
        if state.oracle.is_changing() {
            state.report.note("a change is left unfinished", "");
        }
        (0..one_of(&[0, 1, 4, 12])).for_each(|_| state.stream.put(scenario.transforms.dedupes));
        let (event, detail) = match fastrand::u8(..27) {
            0..3 if has_room => ("split", state.stream.split()),
            3..6 if has_room => ("merge", state.stream.merge()),
            6..8 if scenario.expires_shards => ("a shard expires", state.stream.expire()),
            8..11 | 22..25 => match state.log.compact(scenario.tombstone_retention) {
                0 => ("compaction", Some(0)),
                count => ("compaction removes tombstones", Some(count)),
            },
            25 if state.stream.late_streams < 2 => {
                state.stream.late_streams += 1;
                ("a stream appears", Some(state.stream.late_streams))
            }
            26 => ("a snapshot is damaged", state.log.damage_snapshot()),
            11 => return worker.crash(state),
            12 => return worker.freeze(state),
            13 => {
                let task = fastrand::usize(..MAX_TASKS);
                state.plan.owners[task] = fastrand::usize(..self.workers.len());
                ("a task moves", Some(task))
            }
            14 => {
                state.plan.definition = Definition::any();
                ("the definition changes", Some(state.plan.definition.tasks as usize))
            }
            15 | 16 if scenario.edits_offsets => return self.halt(state),
            17..22 if !state.plan.is_running => {
                state.plan.is_running = true;
                ("resume", Some(0))
            }
            _ => return,
        };
        detail.into_iter().for_each(|detail| state.report.note(event, detail));
        state.plan.news.notify_waiters();
    }

    /// The edit does not wait until the tasks have stopped, and the pipeline may be resumed meanwhile.
    fn halt(&self, state: &mut State) {
        let offset = || {
            let shard = fastrand::usize(..state.stream.shards.len());
            let at = Position::Next(fastrand::usize(..=state.stream.shards[shard].records.len()));
            let place = [Place::Start, Place::End, Place::At(json!(at))]
                .into_iter()
                .nth(fastrand::usize(..4).min(2));
            Offset { split: id(shard), place: place.unwrap_or(Place::Start) }
        };
        let edit = match fastrand::u8(..4) {
            0 => Edit::Keep,
            1 => Edit::Reset,
            // What state means after a move is up to the operator.
            _ if self.world.scenario.transforms.have_state() => Edit::Reset,
            _ => Edit::Move(std::iter::repeat_with(offset).take(fastrand::usize(1..3)).collect()),
        };
        state.report.note("stop", "");
        state.plan.is_running = false;
        state.plan.news.notify_waiters();
        let process = Process::new("the operator".into(), &self.world);
        let (pipeline, authority) =
            (state.plan.definition.build(&process), authority(&process, |plan| !plan.is_running));
        tokio::spawn(process.death.clone().run_until_cancelled_owned(async move {
            if let Some(error) = pipeline
                .halt(&edit, &authority)
                .await
                .err()
                .filter(|error| error.kind() == ErrorKind::Fail)
            {
                process.world.lock().report.judge(Err(format!("an edit fails: {error}")));
            }
        }));
    }
}
