// Copies rows of a weight table to the output, times `scale`. A thread decodes one block.
// A table that spans several buffers gets a dispatch for each, which skips the ids that it does not hold.
#from "common.wgsl" import writer, folded, step_rows
#include "weight.wgsl"
{{ writer("output", format.columns) }}
#if history_stride
{{ step_rows() }}
var<storage, read> history: array<i32>;
#else
var<storage, read> ids: array<i32>;
#endif

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let index = {{ folded("group") }} * {{ threads }}u + thread;
  if index >= {{ ids_per_row }}u * BLOCKS { return; }
  let row = group.x * {{ ids_per_row }}u + index / BLOCKS;
  #if history_stride
  let id = history[step_rows[row].slot * {{ history_stride }}u + step_rows[row].position];
  #else
  let id = ids[row];
  #endif
  let held = clamp(id, 0, {{ table_rows - 1 }}) - {{ first_row }};
  if held < 0 || held >= {{ shard_rows }} { return; }
  let block = unpack_block(fetch_block(u32(held), index % BLOCKS));
  #for quad in range(8)
  store_output(row, index % BLOCKS * 8u + {{ quad }}u, values_{{ quad }}(block) * {{ scale | f32 }});
  #endfor
}
