use std::ops::Range;

use super::*;

fn all_matches(
    regex: &Regex,
    text: &str,
    mut steps: usize,
) -> Result<Vec<Vec<Option<Range<usize>>>>, OutOfSteps> {
    let (mut searcher, mut all) = (Searcher::new(regex, text), Vec::new());
    while let Some(found) = searcher.next(&mut steps)? {
        all.push((0..regex.group_count()).map(|index| found.group(index)).collect());
    }
    Ok(all)
}

fn random_pattern(random: &mut fastrand::Rng, depth: usize) -> String {
    const CHARACTERS: [&str; 14] = [
        "a", "B", "k", "é", ".", " ", r"\w", r"\W", r"\d", r"\s", "[^a]", "[A-c]", r"[^\d_]", r"\n",
    ];
    const OTHERS: [&str; 8] = ["^", "$", r"\b", r"\B", "(?i)", "(?-i)", "(?m)", "(?s)"];
    const REPEATS: [&str; 8] = ["", "", "", "*", "+", "?", "+?", "{1,2}"];
    let part = |_| match random.usize(..8) {
        0 => random.choice(OTHERS).unwrap().to_owned(),
        1 | 2 if depth > 0 => {
            let [left, right] = [(); 2].map(|()| random_pattern(random, depth - 1));
            format!("({left}|{right}){}", random.choice(["", "?", "{2}"]).unwrap())
        }
        _ => [random.choice(CHARACTERS).unwrap(), random.choice(REPEATS).unwrap()].concat(),
    };
    (0..depth + 1).map(part).collect()
}

#[test]
fn matches_and_groups_are_those_of_regex_lite() {
    let mut random = fastrand::Rng::with_seed(1);
    let alphabet = ['a', 'A', 'b', 'B', 'é', 'É', '\u{212a}', '1', '٣', ' ', '\n', '_'];
    for _ in 0..2000 {
        let pattern = random_pattern(&mut random, 2);
        let ours = Regex::ascii(&pattern, Flags::default()).unwrap();
        let theirs = regex_lite::Regex::new(&pattern).unwrap();
        for length in 0..8 {
            let text: String = (0..length).map(|_| random.choice(alphabet).unwrap()).collect();
            let expected: Vec<Vec<_>> = theirs
                .captures_iter(&text)
                .map(|groups| groups.iter().map(|group| group.map(|it| it.range())).collect())
                .collect();
            let has_match = ours.is_match(&text, &mut 100_000);
            assert_eq!(has_match, Ok(!expected.is_empty()), "{pattern} in {text:?}");
            assert_eq!(all_matches(&ours, &text, 100_000), Ok(expected), "{pattern} in {text:?}");
        }
    }
}

#[test]
fn a_quadratic_search_runs_out_of_steps_where_a_linear_one_does_not() {
    let count = |pattern| {
        let regex = Regex::ascii(pattern, Flags::default()).unwrap();
        all_matches(&regex, &"a".repeat(10_000), 100_000).map(|all| all.len())
    };
    assert_eq!(count("z|a"), Ok(10_000));
    assert_eq!(count(".*z|a"), Err(OutOfSteps));
    assert_eq!(count("a{1000}z"), Err(OutOfSteps));
}

#[test]
fn a_replacement_names_groups_by_number_and_by_name() {
    let regex = Regex::ascii("(?<first>a)(x)?(b)", Flags::default()).unwrap();
    let replaced = regex.replace_first("1ab2ab", "${3}${2}$$${first}", &mut 1000);
    assert_eq!(replaced.unwrap(), "1b$a2ab");
}
