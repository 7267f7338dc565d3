// Computes a tensor with one thread for each element. `functions` come from generic.py: one for each op that is fused
// here, from (row, flat index) to an element. The last is the result.
#from "common.wgsl" import folded, step_rows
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

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let i = {{ folded("group") }} * {{ threads }}u + thread;
  if i >= {{ size }}u { return; }
  output[{{ "step_rows[group.x].slot" if by_slot else "group.x" }} * {{ size }}u + i] = value{{ functions | length - 1 }}(group.x, i);
}
