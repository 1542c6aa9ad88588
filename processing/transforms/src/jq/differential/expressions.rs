//! Generates expressions and inputs from templates.
//!
//! In a template, `%E` stands for an expression, `%P` for a path, `%K` for a key, `%V` for a value,
//! `%O` for an operator and `%U` for an update.

use fastrand::Rng;

use super::pick;

const SCALARS: &str = r#"null ¦ null ¦ true ¦ false ¦ 0 ¦ 1 ¦ 1 ¦ 2 ¦ 3 ¦ -1 ¦ 1.5 ¦ -2.5 ¦ "" ¦ "a" ¦ "b" ¦ "a,b a" ¦ "é'<\t\"" ¦ "12""#;

const RARE_VALUES: &str = r#"" 1" ¦ "007" ¦ "[1, {}]" ¦ "true" ¦ "YWI=" ¦ "4oI" ¦ "7aCAYQ" ¦ "%C3%a9" ¦ "%c3" ¦ "a\u0000\u007f" ¦ 97
    [{"key":"a","value":1},{"Name":"b","Value":null}] ¦ [{"key":1}] ¦ [{"name":"a","v":1}] ¦ [[1,2],[3]] ¦ [1,2,2,3] ¦ ["a",0]
    {"start":1,"end":null} ¦ [["a"],["b",0]] ¦ [[0],[-1]] ¦ [97,233.5,-1]"#;

const KEYS: &str = r#""a" ¦ "b" ¦ 0 ¦ 0 ¦ 1 ¦ 2 ¦ -1 ¦ -2 ¦ 1.5 ¦ -0.5 ¦ null ¦ (0, 1) ¦ (1, 0) ¦ ("a", "b") ¦ length ¦ empty"#;

const SIMPLE_PATHS: &str = ". ¦ .a ¦ .b ¦ .c ¦ .a? ¦ .b? ¦ .[0] ¦ .[0]? ¦ .[1]? ¦ .[-1]? ¦ .[] ¦ .[] ¦ .a.b ¦ .[].a ¦ .[0][] ¦ .[.[0]] ¦ .[]? ¦ .[]? ¦ .. ¦ .a.b? ¦ .a?[]?
    .[1:]? ¦ .[:1] ¦ .[%K]? ¦ .[%K] ¦ .[%K:%K]? ¦ .[%K]?[%K]? ¦ .[]?[%K]? ¦ first? ¦ last? ¦ empty ¦ recurse ¦ (.. | numbers) ¦ (.[]? | scalars)";

const PATHS: &str = r#"(%P | %P) ¦ (%P | %P) ¦ (%P, %P) ¦ (%P, %P) ¦ (%P // %P) ¦ (%P)? ¦ (try %P) ¦ (%P)[%K]? ¦ (%P | select(%E))
    (%P | select(. != %V)) ¦ (if %E then %P else %P end) ¦ first(%P) ¦ limit(%K; %P) ¦ skip(1; %P) ¦ nth(1; %P)
    getpath([%K]) ¦ getpath(["a", "b"]) ¦ (%K as $k | .[$k]?) ¦ recurse(.[]?; . != null) ¦ (def p: %P; p | p) ¦ (%P, error)
    (label $l | %P, break $l) ¦ (%P | arrays) ¦ (%P | values)"#;

const UPDATES: &str = "%P = %E ¦ %P = %V ¦ %P |= %E ¦ %P |= %E ¦ %P |= [.] ¦ %P |= empty ¦ %P |= (1, 2) ¦ %P |= select(%E) ¦ %P += %E
    %P += (1, 2) ¦ %P -= %E ¦ %P *= %E ¦ %P /= 2 ¦ %P %= 2 ¦ %P //= %E ¦ %P = %E // %E ¦ %P // %P |= %E ¦ del(%P) ¦ del(%P) ¦ del(%P, %P)
    path(%P) ¦ pick(%P) ¦ delpaths([path(%P)]) ¦ setpath([%K]; %E) ¦ setpath(path(%P); %E) ¦ paths ¦ paths(%E) ¦ walk(%E)
    walk(numbers |= %E) ¦ map_values(%E) ¦ with_entries(.value |= %E) ¦ with_entries(select(%E)) ¦ to_entries ¦ (%U) | (%U)";

const SIMPLE: &str = r#". ¦ %V ¦ %V ¦ %V ¦ %P ¦ %P ¦ (1, 2) ¦ (null, 3) ¦ empty ¦ length ¦ type ¦ not ¦ tojson ¦ (. == %V) ¦ error("x")"#;

const OPERATORS: &str = "+ ¦ + ¦ + ¦ - ¦ * ¦ / ¦ % ¦ // ¦ // ¦ and ¦ or ¦ , ¦ , ¦ |";

const COMPOUND: &str = r#"(%E %O %E) ¦ (%E %O %E) ¦ (%E %O %E %O %E) ¦ (7 %O 5 %O 3 %O 2) ¦ (%E == %E) ¦ (%E < %E) ¦ (%E | %E) ¦ (%E, %E)
    [%E] ¦ {a: %E, b: %E} ¦ {(%E | tojson): %E, a} ¦ {("a", "b"): %E, c: %E, a: 1} ¦ "\(%E)-\(%E)" ¦ @json "\(%E)\(%E)\(%E)" ¦ (%E)[%E]?
    (%E)[%K:%K] ¦ (%E)? ¦ (try %E catch (. == "x")) ¦ (if %E then %E else %E end) ¦ (if %E then %E end) ¦ (%E as $v | [$v, %E])
    (%E as [$v, {a: $w}] | [$v, $w]) ¦ (%E as {$a, b: [$b]} | {$a, $b}) ¦ (reduce %E as $v (%V; %E)) ¦ (reduce %E as $v ([]; . + [$v], %E))
    (foreach %E as $v (%E; %E)) ¦ (foreach (1, 2, 3) as $v (0; [., $v], %E; [$v, .])) ¦ (label $o | foreach %E as $v (0; . + 1; ., break $o))
    first(%E) ¦ last(%E) ¦ limit(2; %E) ¦ isempty(%E) ¦ any(%E; %E) ¦ all(%E; %E) ¦ add(%E) ¦ map(%E) ¦ select(%E) ¦ (%U)
    (def f(g; $h): [g, $h]; f(%E; %E)) ¦ (def f($g; $h): [$g, $h]; f(%E; %E)) ¦ (label $o | %E, break $o, 1) ¦ IN(%E) ¦ IN(%E; %E)"#;

const FUNCTIONS: &str = r#"length ¦ utf8bytelength ¦ keys ¦ keys_unsorted ¦ has(%V) ¦ has(%K) ¦ in(%V) ¦ contains(%V) ¦ inside(%V) ¦ add ¦ any ¦ all
    flatten ¦ flatten(%K) ¦ reverse ¦ sort ¦ unique ¦ min ¦ max ¦ sort_by(%E) ¦ group_by(%E) ¦ unique_by(%E) ¦ min_by(%E) ¦ max_by(%E)
    index(%V) ¦ rindex(%V) ¦ indices(%V) ¦ bsearch(%V) ¦ .[%V] ¦ .[%V:%V] ¦ join(%V) ¦ split(%V) ¦ ltrimstr(%V) ¦ rtrimstr(%V) ¦ trimstr(%V)
    startswith(%V) ¦ endswith(%V) ¦ trim ¦ ltrim ¦ rtrim ¦ ascii_upcase ¦ ascii_downcase ¦ explode ¦ implode ¦ tostring ¦ tojson ¦ fromjson
    tonumber ¦ toboolean ¦ @csv ¦ @tsv ¦ @sh ¦ @html ¦ @uri ¦ @urid ¦ @base64 ¦ @base64d ¦ @text ¦ to_entries ¦ from_entries ¦ with_entries(.)
    transpose ¦ combinations ¦ combinations(2) ¦ INDEX(%E) ¦ getpath(%V) ¦ setpath(%V; 1) ¦ delpaths(%V) ¦ first ¦ last ¦ nth(%K)
    abs ¦ floor ¦ ceil ¦ round ¦ trunc ¦ fabs ¦ nearbyint ¦ isnan ¦ isinfinite ¦ isnormal ¦ isfinite ¦ finites ¦ normals ¦ iterables ¦ scalars ¦ -(.)
    log ¦ exp ¦ sqrt ¦ (numbers | abs | floor | todate, gmtime, (gmtime | mktime), (todate | fromdate))
    ([2026, %K, 40, 25, 0, 0, 0, 0] | mktime, todate, strftime("%c %x %Z %%c"))
    pow(2, 4; %K) ¦ fmin(%K; %K) ¦ range(%V) ¦ range(%K; %K) ¦ limit(5; range(%K; 3; %K)) ¦ limit(%V; 1, 2, 3) ¦ skip(%V; 1, 2, 3) ¦ nth(%V; 1, 2)
    (. + %V) ¦ (. - %V) ¦ (. * %V) ¦ (. / %V) ¦ (. % %V) ¦ (. < %V) ¦ (numbers / 1e6 | tojson) ¦ (numbers * 1e20 | tojson) ¦ test(%V) ¦ splits("a"; %V)"#;

pub(super) fn update(random: &mut Rng) -> String {
    let depth = random.usize(1..4);
    expand(random, "%U", depth)
}

pub(super) fn any(random: &mut Rng) -> String {
    let template = pick(random, COMPOUND);
    expand(random, template, 2)
}

pub(super) fn function(random: &mut Rng) -> String {
    let template = pick(random, FUNCTIONS);
    expand(random, template, 0)
}

fn expand(random: &mut Rng, template: &str, depth: usize) -> String {
    let mut pieces = template.split('%');
    let mut code = pieces.next().unwrap().to_owned();
    for piece in pieces {
        let is_compound = depth > 0 && random.bool();
        let choices = match piece.chars().next() {
            Some('E') if is_compound => COMPOUND,
            Some('E') => SIMPLE,
            Some('P') if is_compound => PATHS,
            Some('P') => SIMPLE_PATHS,
            Some('K') => KEYS,
            Some('O') => OPERATORS,
            Some('U') => UPDATES,
            Some('V') => {
                code += &(value(random) + &piece[1..]);
                continue;
            }
            _ => {
                code += &format!("%{piece}");
                continue;
            }
        };
        let template = pick(random, choices);
        code += &(expand(random, template, depth.saturating_sub(1)) + &piece[1..]);
    }
    code
}

pub(super) fn value(random: &mut Rng) -> String {
    match random.usize(..5) {
        0 => pick(random, RARE_VALUES).into(),
        1 => nested(random, 1),
        _ => pick(random, SCALARS).into(),
    }
}

pub(super) fn container(random: &mut Rng) -> String {
    if random.usize(..12) == 0 { "null".into() } else { nested(random, 2) }
}

fn nested(random: &mut Rng, depth: usize) -> String {
    let (is_array, length) = (random.bool(), random.usize(..4));
    let mut keys = ["a", "b", "c"];
    random.shuffle(&mut keys);
    let items = keys[..length].iter().map(|key| {
        let is_nested = depth > 0 && random.bool();
        let item = if is_nested { nested(random, depth - 1) } else { pick(random, SCALARS).into() };
        if is_array { item } else { format!(r#""{key}":{item}"#) }
    });
    let items = items.collect::<Vec<_>>().join(",");
    if is_array { format!("[{items}]") } else { format!("{{{items}}}") }
}
