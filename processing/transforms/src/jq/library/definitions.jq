# These definitions are loaded after jaq's, and shadow those with the same name. A name that starts
# with `_` is a helper, a function written in Rust, or an alias of a shadowed definition.

def _array: if isarray then . else error("cannot use a value of type \(type) as an array") end;
def _number: if isnumber then . else error("cannot use a value of type \(type) as a number") end;
def _swap($from; $to): split($from) | join($to);

# Formats
def @json: tojson;
def @csv:
  _array
  | map(if isstring then "\"" + (_swap("\""; "\"\"") | _swap("\u0000"; "\\0")) + "\"" elif isnan then null end)
  | join(",");
def @tsv:
  _array
  | map(if isstring then
      _swap("\\"; "\\\\") | _swap("\t"; "\\t") | _swap("\r"; "\\r") | _swap("\n"; "\\n") | _swap("\u0000"; "\\0")
    elif isnan then null end)
  | join("\t");
def @sh:
  [if isarray then .[] end | if isstring then "'\(escape_sh | _swap("\u0000"; "\\0"))'" elif . == null then "null" end]
  | join(" ");
def @html: tostring | escape_html | _swap("\u0000"; "\\0");
def @base64d: tostring | _decode_base64;
def @urid: tostring | _decode_uri;

def toboolean:
  if . == true or . == "true" then true
  elif . == false or . == "false" then false
  else error("cannot use a value of type \(type) as a boolean") end;
def toarray: if isarray then . else [.] end;
def trimstr($affix): ltrimstr($affix) | rtrimstr($affix);

# Mathematics
def gamma: lgamma;
def nearbyint: rint;
def isnormal: isnumber and (isnan or isinfinite | not) and fabs >= 2.2250738585072014e-308;

# Dates. jaq's parse errors are replaced, because they can quote the record.
def _strptime($format): strptime($format);
def strptime($format): try _strptime($format) catch error("a value is not a date in the given format");
def _fromdate: fromdateiso8601;
def fromdateiso8601: try _fromdate catch error("a value is not a date such as 2026-01-31T08:00:00Z");
def fromdate: fromdateiso8601;
# An out-of-range field carries over, so adding to the day or the month works.
def _mktime: mktime;
def mktime:
  (_array | .[:6] | map(_number)) as $fields
  | ($fields[:5] | map(trunc)) as [$year, $month, $day, $hour, $minute]
  | ($month / 12 | floor) as $years
  | ([$year + $years, $month - $years * 12, 1, 0, 0, 0] | _mktime)
    + ((($day - 1) * 24 + $hour) * 60 + $minute) * 60 + $fields[5];
def _todate: todateiso8601;
def todateiso8601: if isarray then mktime end | _todate;
def todate: todateiso8601;
def _strftime($format): strftime($format);
def strftime($format):
  def as_in_c: _swap("%c"; "%a %b %e %T %Y") | _swap("%x"; "%D") | _swap("%Z"; "GMT");
  if isarray then mktime end | _strftime($format | split("%%") | map(as_in_c) | join("%%"));

# Generators
def _range($from; $to; $by): range($from; $to; $by);
def range($from; $to; $by): if $by == 0 then empty else _range($from; $to; $by) end;
def range($from; $to): _range($from | _number; $to | _number; 1);
def range($to): range(0; $to);

def _count:
  if . < 0 then error("a count must be a number, and not negative")
  elif isnumber then .
  else _refuse_count end;
def _limit($n; outputs): limit($n; outputs);
def limit($n; outputs): _limit($n | _count; outputs);
def _skip($n; outputs): skip($n; outputs);
def skip($n; outputs): _skip($n | _count | floor; outputs);
def nth($n; outputs): first(skip($n; outputs));
def _last(outputs): last(outputs);
def last(outputs): _last(outputs) as $last | $last;

# Searching
def in(container): . as $needle | container | has($needle);
def inside(container): . as $part | container | contains($part);
def index($part): indices($part) | first;
def rindex($part): indices($part) | .[-1:] | first;
def IN(candidates): . as $value | any(candidates; . == $value);
def IN(source; candidates): any(source == candidates; .);
def INDEX(rows; name): reduce rows as $row ({}; . + ([{($row | name | tostring): $row}] | add));
def INDEX(name): INDEX(.[]; name);

# Arrays
def _reverse: reverse;
def reverse: if isarray or length > 0 then _reverse else [] end;
def _sort_by(key): sort_by(key);
def sort_by(key): if isarray and length == 1 then map(key) as $checked | . else _sort_by(key) end;
def _flatten: flatten;
def flatten: [.[]] | _flatten;
def flatten($depth):
  def items($left): .[] | if isarray and $left != 0 then items($left - 1) end;
  if $depth < 0 then error("a depth must not be negative") else [items($depth)] end;
def transpose: [.[]] as $rows | [range(map(length) | max // 0) as $column | $rows | map(.[$column])];
def combinations:
  . as $choices | length as $count
  | def from($at): if $at < $count then [$choices[$at][]][] as $item | [$item] + from($at + 1) else [] end;
  from(0);
def combinations(count): . as $choice | [range(count) | $choice] | combinations;

# Paths
def setpath(place; value): _put(value; place);
def paths(wanted): path(.. | select(wanted)) | select(. != []);
def leaf_paths: paths(scalars);
def del(places): delpaths([path(places)]);
def pick(places): . as $whole | reduce path(places) as $place (null; _put($whole | getpath($place); $place));

def from_entries:
  reduce .[] as $entry ({};
    . + {($entry | .key // .Key // .name // .Name): ($entry | if has("value") then .value else .Value end)});
def with_entries(change): to_entries | map(change) | from_entries;

# Regular expressions. The bindings are in the order in which jq loops over the arguments.
def _pattern: if isarray then .[0] end;
def _flags: if isarray then .[1] else null end;
def test(pattern; flags): flags as $flags | _test(pattern; $flags);
def test($both): _test($both | _pattern; $both | _flags);
def match(pattern; flags): flags as $flags | _matches(pattern; $flags)[];
def match($both): match($both | _pattern; $both | _flags);
def capture(pattern; flags): flags as $flags | _captures(pattern; $flags)[];
def capture($both): capture($both | _pattern; $both | _flags);
def scan($pattern; $flags): _scans($pattern; "g" + $flags)[];
def scan($pattern): scan($pattern; null);
def splits($pattern; $flags): _split($pattern; "g" + $flags)[];
def splits($pattern): splits($pattern; null);
def split($pattern; $flags): _split($pattern; "g" + $flags);
def sub($pattern; replacement; $flags): _replace(replacement; $pattern; $flags);
def sub($pattern; replacement): _replace(replacement; $pattern; null);
def gsub($pattern; replacement; flags): _replace(replacement; $pattern; flags + "g");
def gsub($pattern; replacement): _replace(replacement; $pattern; "g");
