use shardgate_api::{Bytes, ErrorKind};

use super::*;

const ORDER: &str = r#"{"id":7,"name":"Zoë Ray","n":null,"tags":["b","a","b"],"user":{"id":1,"geo":{"city":"Oslo"}},"items":[{"k":"x","v":2},{"k":"y","v":0.5},{"k":"x","v":3}]}"#;

/// All outputs, as an array.
fn run(code: &str, value: impl AsRef<[u8]>) -> Result<String, String> {
    let program = Program::compile("value", code).map_err(|error| error.to_string())?;
    let value = Bytes::copy_from_slice(value.as_ref());
    let mut record = Record::new(Some(Bytes::from("k").into()), Some(value.into()));
    let outputs =
        program.all(&mut record).inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Reject));
    outputs.map(|outputs| Json::from(outputs).to_string()).map_err(|error| error.to_string())
}

/// Each line has an expression, and what jq 1.8 yields for it.
#[test]
fn expressions_yield_what_they_do_in_jq() {
    let cases = include_str!("cases.tsv").lines().map(|line| line.split_once('\t').unwrap());
    let wrong = cases.filter_map(|(code, expected)| {
        let found = run(code, ORDER);
        (found.as_deref() != Ok(expected)).then(|| format!("{code}\n    {found:?}"))
    });
    let wrong: Vec<_> = wrong.collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn what_cannot_agree_with_jq_is_refused_whatever_the_expression_catches() {
    for (code, cause) in [
        (r#""(?=a)" as $pattern | "a" | test($pattern)"#, "look-around"),
        (r#""l" as $flags | "a" | test("a"; $flags)"#, "the flag l"),
        (r#""a" | match("(a*)*")"#, "a repeated group that can be empty"),
        (r#""é" | gsub(""; "-")"#, "an empty match before a character outside ASCII"),
        (r#""ß" | test("ss"; "i")"#, "one character stands for several letters"),
        ("path(. as $whole | $whole)", "invalid path expression"),
        ("(1)? |= 2", "invalid path expression"),
        ("path(reduce 1 as $_ (.; .))", "invalid path expression"),
        ("path(foreach 1 as $_ (.; .))", "invalid path expression"),
        ("label $out | try break $out catch 1", "a `break` out of `try`"),
        ("label $out | foreach 1 as $_ (0; 1, break $out)", "a `break` after an output"),
        ("reduce 1 as $_ (1, 2; .)", "several initial values"),
        (r#"limit("a"; 1)"#, "a count that is not a number"),
        ("nan == nan", "NaN with NaN"),
    ] {
        let error = run(&format!("try ({code}) catch 0"), "1").unwrap_err();
        assert!(error.contains(cause), "{code}: {error}");
    }
}

#[test]
fn a_written_pattern_that_is_not_supported_does_not_compile() {
    for code in [
        r#"test("\\h")"#,
        r#"gsub("a++"; "")"#,
        r#"scan("(?U)a"; "i")"#,
        r#"match("a"; "l")"#,
        r#"test("\\b.*c")"#,
        r#"test("(?:a|$)?")"#,
    ] {
        let error = Program::compile("value", code).err().unwrap().to_string();
        assert!(error.contains("is not supported"), "{code}: {error}");
    }
    assert_eq!(run(r#"def test($x): $x; test("a++")"#, "1").unwrap(), r#"["a++"]"#);
}

#[test]
fn numbers_keep_their_digits_and_long_ids_compare_exactly() {
    let value = r#"{"b":1.10,"id":123456789012345678901,"a":9007199254740993}"#;
    assert_eq!(
        run(".c = -2.50 | del(.id)", value).unwrap(),
        r#"[{"b":1.10,"a":9007199254740993,"c":-2.50}]"#
    );
    assert_eq!(
        run(".a + 1, (.id | tostring)", value).unwrap(),
        r#"[9007199254740994,"123456789012345678901"]"#
    );
    assert_eq!(
        run(".id == (123456789012345678901, 123456789012345678902)", value).unwrap(),
        "[true,false]"
    );
}

#[test]
fn sha256_is_in_hex() {
    let expected = r#"["ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"]"#;
    assert_eq!(run("sha256", r#""abc""#).unwrap(), expected);
}

#[test]
fn an_expression_that_ignores_the_value_takes_any_bytes() {
    assert_eq!(
        run(r#"$key == "k", {line: $text}, ($text | length)"#, "a b").unwrap(),
        r#"[true,{"line":"a b"},3]"#
    );
    assert_eq!(run(r#""x\($key)""#, b"\xff").unwrap(), r#"["xk"]"#);
    for code in [
        "length",
        "$key, .",
        "{a}",
        "$headers[.a]",
        "if $key then . else 1 end",
        "if $key == 1 then 1 end",
    ] {
        assert!(run(code, "a b").unwrap_err().contains("invalid JSON"), "{code}");
    }
}

#[test]
fn nothing_outside_the_record_can_be_reached() {
    for code in [
        "env",
        "$ENV",
        "input",
        "inputs",
        "input_filename",
        "halt",
        "halt_error",
        "debug",
        "stderr",
        "localtime",
    ] {
        assert!(run(code, "1").unwrap_err().contains("there is no"), "{code}");
    }
    for code in [r#"include "a"; 1"#, r#"import "a" as a; 1"#, r#"import "a" as $a; 1"#] {
        assert!(run(code, "1").unwrap_err().contains("cannot import or include"), "{code}");
    }
}

#[test]
fn a_run_past_a_limit_rejects_its_record_whatever_it_catches() {
    for (code, cause) in [
        (r#""a" * 1e6 | [match("(a)()()()"; "g")]"#, "64MiB"),
        (r#""a" | test("()" * 101)"#, "up to 100 groups"),
        (r#""a" | test("a" * 600000)"#, "more than 64MiB"),
        (r#""a" | test("(?:a{1000}){200}")"#, "size limit"),
        (r#""a" | test("(a{1000}){1000}")"#, "size limit"),
        ("try (def f: 1 + f; f) catch 0", "recurses too deeply"),
        ("last(range(infinite))?", "8 million steps"),
        (r#""é" | try test("\\w" * 20000)"#, "size limit"),
        ("repeat(.) = 1", "64MiB"),
        ("\"x\" * 1e15", "64MiB"),
        ("[] | .[1e12] = 1", "64MiB"),
        ("\"x\" * 1000 | until(false; . + .)", "64MiB"),
        ("\"x\" * 2e6 | gsub(\"\"; \"\")", "64MiB"),
        ("\"x\" * 1e6 | repeat(.)", "more than 32MiB"),
        ("reduce range(100) as $_ (1; [., .])", "more than 32MiB"),
        ("reduce range(50000) as $_ (1; [.])", "128 levels"),
        ("reduce range(50000) as $_ (1; [.]) | . == .", "recurses too deeply"),
        ("reduce range(50000) as $_ (1; [.]) | [..]", "recurses too deeply"),
    ] {
        let error = run(code, "1").unwrap_err();
        assert!(error.contains(cause), "{code}: {error}");
    }
}

#[test]
fn a_panic_of_the_interpreter_rejects_only_its_record() {
    assert_eq!(meter::metered::<()>(|| panic!()).unwrap_err().kind(), ErrorKind::Reject);
}

#[test]
fn building_a_large_object_or_array_step_by_step_is_within_the_limits() {
    let code = r#"reduce range(20000) as $n ({}; .["k\($n)"] = $n), reduce range(20000) as $n ([]; . + [$n]),
        ([range(20000) | [.]] | add), ("ab " * 100000 | gsub(" "; "")) | length"#;
    assert_eq!(run(code, "1").unwrap(), "[20000,20000,20000,200000]");
}

#[test]
fn appending_to_a_field_step_by_step_does_not_copy_it() {
    let code = "reduce range(20000) as $n ({}; .a.b += [$n] | .c |= . + [$n]) | .a.b + .c | length";
    assert_eq!(run(code, "1").unwrap(), "[40000]");
}

#[test]
fn an_error_names_types_and_quotes_no_data() {
    for code in
        [".a + 1", ".a.b", ".a[]", ".a | tonumber", ".a | fromjson", ".a | fromdate", "error(.)"]
    {
        let error = run(code, r#"{"a":"secret"}"#).unwrap_err();
        assert!(error.starts_with("`value`: ") && !error.contains("secret"), "{error}");
    }
}

#[test]
fn the_deepest_code_is_compiled_or_refused_without_a_crash() {
    for code in
        ["[".repeat(8000) + &"]".repeat(8000), "-".repeat(16000) + "1", ".|".repeat(8000) + "."]
    {
        assert!(run(&code, "1").is_err());
    }
    assert!(run(&" ".repeat(20_000), "1").unwrap_err().contains("16KiB"));
}
