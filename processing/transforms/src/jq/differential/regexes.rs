//! Generates calls of jq's regex functions, and texts to search.

use fastrand::Rng;
use shardgate_api::json::Json;

use super::pick;

const ATOMS: &str = r"a ¦ a ¦ a ¦ b ¦ b ¦ B ¦ k ¦ s ¦ t ¦ 1 ¦ é ¦ É ¦ σ ¦ - ¦ . ¦ . ¦ \. ¦ \n ¦ \t ¦ \  ¦ \x61 ¦ \x{e9}
    \w ¦ \w ¦ \W ¦ \d ¦ \D ¦ \s ¦ \S ¦ [ab] ¦ [^a] ¦ [a-k] ¦ [^A-Z] ¦ [\w.] ¦ [^\W\d] ¦ [\s\d] ¦ [à-ÿ] ¦ [^\n]";

const RARE_ATOMS: &str = r"ß ¦ ss ¦ ſ ¦ İ ¦ ı ¦ \< ¦ \> ¦ \- ¦ \_ ¦ \é ¦ ] ¦ } ¦ a{,2} ¦ a{x} ¦ a{1 ¦ \e ¦ \r ¦ [\b] ¦ [#] ¦ [ ]
    []a] ¦ [^]a] ¦ [a-] ¦ [-a] ¦ [\w-.] ¦ [a-b-k] ¦ [a&&b] ¦ [a[b] ¦ [a~~b] ¦ [+--] ¦ [--a] ¦ [\S] ¦ [\D] ¦ [^\S] ¦ [ßa] ¦ [$^]
    [[:alpha:]] ¦ [[:^alpha:]] ¦ [[:alnum:]] ¦ [[:upper:]] ¦ [[:lower:]] ¦ [^[:lower:]] ¦ [[:^upper:]] ¦ [[:digit:]-a]
    [[:punct:]] ¦ [[:space:]] ¦ [[:blank:]] ¦ [[:cntrl:]] ¦ [[:graph:]] ¦ [[:print:]] ¦ [[:word:]] ¦ [[:xdigit:]] ¦ [[:ascii:]]";

const ASSERTIONS: &str = r"^ ¦ ^ ¦ $ ¦ $ ¦ \A ¦ \z ¦ \Z ¦ \b ¦ \b ¦ \B ¦ (?i) ¦ (?-i) ¦ (?m) ¦ (?s) ¦ (?x) ¦ (?m)^ ¦ (?m)$ ¦ ()";

/// Constructs that are unsupported or invalid.
const FOREIGN: &str = r"\h ¦ \v ¦ \R ¦ \K ¦ \p{L} ¦ a++ ¦ a** ¦ (?=a) ¦ (?>a) ¦ (?P<n>a) ¦ (?U)a ¦ (a)\1 ¦ ( ¦ ) ¦ [a ¦ [b-a]";

const QUANTIFIERS: &str =
    "* ¦ * ¦ + ¦ + ¦ + ¦ ? ¦ ? ¦ *? ¦ +? ¦ ?? ¦ {2} ¦ {1,2} ¦ {0,2} ¦ {2,} ¦ {1,2}? ¦ {2}?";

const GROUPS: &str = "( ¦ ( ¦ (?: ¦ (?: ¦ (?<x> ¦ (?<y> ¦ (?i: ¦ (?-i: ¦ (?ms:";

const FLAGS: &str = r#"null ¦ "" ¦ "g" ¦ "g" ¦ "i" ¦ "gi" ¦ "x" ¦ "m" ¦ "s" ¦ "p" ¦ "n" ¦ "gn" ¦ "gms" ¦ ("i", null)"#;

/// `%R` stands for the pattern, and `%F` for the flags.
const CALLS: &str = r#"test(%R) ¦ test(%R; %F) ¦ test([%R, %F]) ¦ match(%R) ¦ match(%R; %F) ¦ match(%R; %F) ¦ match([%R, %F])
    capture(%R) ¦ capture(%R; %F) ¦ capture([%R]) ¦ scan(%R) ¦ scan(%R; %F) ¦ splits(%R) ¦ splits(%R; %F) ¦ split(%R; %F)
    sub(%R; "<\(.x)>") ¦ sub(%R; .x; %F) ¦ gsub(%R; "-") ¦ gsub(%R; tojson; %F) ¦ gsub(%R; "1", "2"; %F)
    gsub(%R; .x // empty) ¦ gsub(%R; .[]) ¦ match(%R, "a"; %F) ¦ scan(%R, "b"; %F) ¦ sub(%R, "a"; "-"; %F) ¦ split(%R, "a"; %F)"#;

pub(super) fn call(random: &mut Rng) -> String {
    let depth = random.usize(..3);
    let pattern = Json::from(pattern(random, depth)).to_string();
    pick(random, CALLS).replace("%F", pick(random, FLAGS)).replace("%R", &pattern)
}

fn pattern(random: &mut Rng, depth: usize) -> String {
    let mut text = String::new();
    for _ in 0..random.usize(1..4) {
        let (atom, may_repeat) = match random.usize(..300) {
            0 => (pick(random, FOREIGN).to_owned(), false),
            1..45 => (pick(random, ASSERTIONS).to_owned(), false),
            45..50 => (random.choice([" ", "#a\n", "\n"]).unwrap().to_owned(), false),
            50..85 => (pick(random, RARE_ATOMS).to_owned(), true),
            85..160 if depth > 0 => {
                (format!("{}{})", pick(random, GROUPS), pattern(random, depth - 1)), true)
            }
            _ => (pick(random, ATOMS).to_owned(), true),
        };
        text += &atom;
        if may_repeat && random.usize(..3) == 0 {
            text += pick(random, QUANTIFIERS);
        }
    }
    if random.usize(..5) == 0 { text + "|" + &pattern(random, depth) } else { text }
}

pub(super) fn text(random: &mut Rng) -> String {
    let ascii = "aaaabbbABkKssSt11 \n\n\t\r._-<]";
    let other = "ééÉσςΣßſ\u{212A}İı٣²€\u{A0}\u{2028}\u{301}日😀";
    let alphabet: Vec<_> = if random.bool() {
        ascii.chars().collect()
    } else {
        ascii.chars().chain(other.chars()).collect()
    };
    let length = random.usize(..10);
    let text: String = (0..length).map(|_| alphabet[random.usize(..alphabet.len())]).collect();
    Json::from(text).to_string()
}
