// Marks the tokens that penalties and n-gram bans apply to. A workgroup walks one row's history.
// sample_chunks.wgsl reads the marks and clears them.
#include "sample.wgsl"
var<storage, read> history: array<u32>;
var<storage, read_write> marks: array<atomic<u32>>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let pick = picks[group.x];
  let first = step_rows[group.x].slot * {{ history_stride }}u;
  let last = first + step_rows[group.x].position;
  for (var at = first + pick.penalty_start + thread; at <= last; at += {{ threads }}u) {
    if history[at] < VOCABULARY { atomicAdd(&marks[group.x * VOCABULARY + history[at]], 1u); }
  }
  if pick.ngram_size == 0u { return; }
  for (var at = first + pick.ngram_start + pick.ngram_size - 1u + thread; at <= last; at += {{ threads }}u) {
    var back = 1u;
    while back < pick.ngram_size && history[at - back] == history[last + 1u - back] { back++; }
    if back == pick.ngram_size && history[at] < VOCABULARY {
      atomicOr(&marks[group.x * VOCABULARY + history[at]], BANNED);
    }
  }
}
