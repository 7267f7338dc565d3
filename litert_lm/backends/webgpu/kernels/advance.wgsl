// Readies a row for the step that follows its pick, without the host: moves it on by one position, and puts the pick's
// result aside, so that one submission can have two steps.
#from "common.wgsl" import step_rows
{{ step_rows(writable=true) }}
var<storage, read_write> results: array<vec2u>;

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) group: vec3u) {
  step_rows[group.x].position++;
  results[{{ rows }}u + group.x] = results[group.x];
}
