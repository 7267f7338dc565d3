// Makes one vector of a run of rows, as `Pool` in graph/pool.py describes. x runs over the pools.
#from "common.wgsl" import reader, writer
struct Pool { first: u32, length: u32, weight: f32, slope: f32, largest: u32 }
var<storage, read> pools: array<Pool>;
{{ reader("rows", width) }}
{{ writer("output", width) }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let quad = group.y * {{ threads }}u + thread;
  let pool = pools[group.x];
  var total = rows_quad(pool.first, quad) * pool.weight;
  for (var row = 1u; row < pool.length; row++) {
    let weighted = rows_quad(pool.first + row, quad) * (pool.weight + pool.slope * f32(row));
    total = select(total + weighted, max(total, weighted), pool.largest != 0u);
  }
  store_output(group.x, quad, total);
}
