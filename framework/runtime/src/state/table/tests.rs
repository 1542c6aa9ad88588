use std::collections::BTreeMap;

use shardgate_api::Clock;

use super::*;

fn first_timer() -> Timer {
    Timer::new(Clock::Wall, i64::MIN)
}

#[test]
fn a_table_agrees_with_a_standard_map_while_it_grows_and_shrinks() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut table, mut model) = (Table::for_loading(), BTreeMap::<String, Slot>::new());
    for share_of_removals in [0.1, 0.5, 0.95, 0.2, 1.0] {
        for _ in 0..12_000 {
            let cell = random.u32(..4000);
            let key = format!("{cell}{}", "é".repeat(cell as usize % 12));
            let clock = random.choice([None, Some(Clock::Wall), Some(Clock::Source)]).unwrap();
            let slot = (random.f64() >= share_of_removals).then(|| Slot {
                value: vec![random.u8(..); random.usize(..20)].into(),
                timer: clock.map(|clock| Timer::new(clock, random.i64(-50..50))),
                written: random.i64(..),
                cell,
            });
            let replaced = table.set(&key, slot.as_ref().map(Slot::borrowed));
            assert_eq!(table.key_in(cell), slot.as_ref().map(|_| &*key));
            assert_eq!(table.get(&key), slot.as_ref().map(Slot::borrowed));
            match slot {
                Some(slot) => assert_eq!(replaced, model.insert(key, slot)),
                None => assert_eq!(replaced, model.remove(&key)),
            }
        }
        assert!(table.entries().eq(model.iter().map(|(key, slot)| (&**key, slot.borrowed()))));
        let timers = model.iter().filter_map(|(key, slot)| Some((slot.timer?, &**key)));
        let mut timers: Vec<_> = timers.collect();
        timers.sort();
        let next = |(timer, key): &(Timer, &str)| table.timer_from(*timer, &format!("{key}\0"));
        assert!(std::iter::successors(table.timer_from(first_timer(), ""), next).eq(timers));
    }
    let mut cells: Vec<_> = model.values().map(|slot| slot.cell).collect();
    cells.sort_unstable();
    assert_eq!(table.finish_loading(), cells);
}

#[test]
fn identities_take_no_more_memory_than_is_counted_while_they_come_and_go() {
    const HELD: i64 = 20_000;
    let (mut random, mut table) = (fastrand::Rng::with_seed(1), Table::new());
    let key =
        |random: &mut fastrand::Rng| (0..22).map(|_| random.alphanumeric()).collect::<String>();
    let counted = memory(&key(&mut random), b"");
    assert!(counted <= 64);
    for now in 0..3 * HELD {
        let timer = Some(Timer::new(Clock::Source, now / 10));
        table.set(&key(&mut random), Some(Slot { value: b"", timer, written: now, cell: 0 }));
        if now >= HELD {
            let oldest = table.timer_from(first_timer(), "").unwrap().1.to_owned();
            table.set(&oldest, None).unwrap();
            let indexes = table.by_key.allocated_bytes() + table.by_timer.allocated_bytes();
            assert!(table.rows.allocated_bytes() + indexes <= counted * HELD as usize);
        }
    }
}
