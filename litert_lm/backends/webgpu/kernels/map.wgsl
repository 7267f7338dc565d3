// Computes a tensor with one thread for each element. `functions` come from generic.py: one for each op that is fused
// here, from (row, flat index) to an element. The last is the result.
// With `run`, a workgroup makes each element instead, by reducing so many of the last function's.
#from "common.wgsl" import combined, folded, reduction, step_rows
#include "math.wgsl"
{{ step_rows() }}
var<storage, read> constants: array<u32>;
#for name, type in inputs
var<storage, read> {{ name }}: array<{{ type }}>;
#endfor
var<storage, read_write> output: array<{{ functions[-1][0] }}>;

#for type, body in functions
fn value{{ loop.index0 }}(row: u32, i: u32) -> {{ type }} { {{ body }} }
#endfor
#set last = "value%d" % (functions | length - 1)
{{ reduction("of_all", run.function, threads, threads, single=true) if run }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let i = {{ folded("group") }}{{ " * %du + thread" % threads if not run }};
  if i >= {{ size }}u { return; }
  #if run
  var own = {{ last }}(group.x, i * {{ run.length }}u + thread);
  for (var at = thread + {{ threads }}u; at < {{ run.length }}u; at += {{ threads }}u) {
    own = {{ combined(run.function, ["own", "%s(group.x, i * %du + at)" % (last, run.length)]) | trim }};
  }
  let result = of_all(own, thread);
  if thread > 0u { return; }
  #else
  let result = {{ last }}(group.x, i);
  #endif
  output[{{ "step_rows[group.x].slot" if by_slot else "group.x" }} * {{ size }}u + i] = result;
}
