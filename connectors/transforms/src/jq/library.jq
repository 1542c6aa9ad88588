def @json: tojson;
def @csv: map(if isstring then "\"" + (split("\"") | join("\"\"")) + "\"" end) | join(",");
def @tsv:
  def swap($from; $to): split($from) | join($to);
  map(if isstring then swap("\\"; "\\\\") | swap("\t"; "\\t") | swap("\r"; "\\r") | swap("\n"; "\\n") end)
  | join("\t");

def @base64d: tostring | . + ["", "", "==", "="][length % 4] | decode_base64;

def toboolean:
  if . == true or . == "true" then true
  elif . == false or . == "false" then false
  else error("cannot use a value of type \(type) as a boolean") end;
def toarray: if isarray then . else [.] end;

def in(container): . as $needle | container | has($needle);
def inside(container): . as $part | container | contains($part);
def index($part): indices($part) | first;
def rindex($part): indices($part) | last;
def IN(candidates): . as $value | any(candidates; . == $value);
def IN(source; candidates): any(source; IN(candidates));
def INDEX(rows; name): reduce rows as $row ({}; . + {($row | name | tostring): $row});
def INDEX(name): INDEX(.[]; name);

def del(places): delpaths([path(places)]);
def leaf_paths: paths(scalars);
def transpose: . as $rows | [range(map(length) | max // 0) as $column | $rows | map(.[$column])];
def from_entries:
  reduce .[] as $entry ({};
    . + {($entry | .key // .k // .name // .Key // .Name | tostring):
      ($entry | if has("value") then .value elif has("Value") then .Value else .v end)});
def with_entries(change): to_entries | map(change) | from_entries;

def sub(pattern; replacement; flags):
  split_groups(pattern; flags) | map(if type == "object" then first(replacement) end) | join("");
def sub(pattern; replacement): sub(pattern; replacement; "");
def gsub(pattern; replacement; flags): sub(pattern; replacement; "g" + flags);
def gsub(pattern; replacement): sub(pattern; replacement; "g");
