//! Each target on its examples with a few random changes, the same ones in every run.

use fastrand::Rng;

use crate::TARGETS;

const ROUNDS: u64 = 2000;

const WORDS: &[&str] = &[
    "{",
    "}",
    "[",
    "]",
    "\"",
    "\\",
    ",",
    ":",
    ".",
    " ",
    "\n",
    "\r\n",
    "\0",
    "é",
    "\u{feff}",
    "${",
    "$$",
    "&a ",
    "*a",
    "<<: ",
    "null",
    "-",
    "-0",
    "0.1",
    "1e400",
    "4294967296",
    "9223372036854775807",
    "99999999999999999999",
    "\\ud83d",
    "\\u0000",
];

fn change(input: &mut Vec<u8>, examples: &[Vec<u8>], dice: &mut Rng) {
    let start = dice.usize(..=input.len());
    let end = input.len().min(start + dice.choice([0, 0, 1, 2, 8, 30]).unwrap());
    let other = dice.choice(examples).unwrap();
    let other = &other[dice.usize(..other.len())..];
    let new = match dice.u8(..5) {
        0 => &[dice.u8(..)],
        1 => &[][..],
        2 => &other[..other.len().min(dice.usize(1..40))],
        _ => dice.choice(WORDS).unwrap().as_bytes(),
    };
    input.splice(start..end, new.iter().copied());
}

#[test]
fn every_parser_keeps_its_properties() {
    for target in TARGETS {
        let (name, examples) = (target.name, (target.examples)());
        let check = |input: &[u8]| {
            let held = std::panic::catch_unwind(|| (target.check)(input));
            held.unwrap_or_else(|_| panic!("{name} fails for {}", input.escape_ascii()))
        };
        assert!(
            examples.iter().filter(|example| check(example)).count() * 2 >= examples.len(),
            "{name}"
        );
        let is_valid = |seed: &u64| {
            let dice = &mut Rng::with_seed(*seed);
            let mut input = dice.choice(&examples).unwrap().clone();
            (0..dice.usize(1..4)).for_each(|_| change(&mut input, &examples, dice));
            check(&input)
        };
        let valid = (0..ROUNDS).filter(is_valid).count() as u64;
        assert!((ROUNDS / 200..ROUNDS).contains(&valid), "{name}: {valid} inputs were valid");
    }
}
