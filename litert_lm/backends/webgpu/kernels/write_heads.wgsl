// Makes a step's heads as heads.wgsl describes. Keys and values go to the cache, and queries to `output`, as
// [row][head][quad]. Steps of several rows need this before attention, because their rows see each other.
#from "common.wgsl" import step_rows
#set writes_cache = parts[-1].name == "values"
#include "math.wgsl"
#include "cache.wgsl"
#include "heads.wgsl"
{{ step_rows() }}
#if query_heads
var<storage, read_write> output: array<vec4f>;
#endif

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let row = step_rows[group.x];
  // Heads are numbered through the queries, the keys and the values.
  let index = group.y * {{ threads // layout.quads }}u + thread / QUADS;
  let is_query = index < {{ query_heads }}u;
  let cached = index - {{ query_heads }}u;
  let part = select({{ 1 if query_heads else 0 }}u + cached / {{ layout.heads }}u, 0u, is_query);
  let quad = make_quad(group.x, part, select(cached % {{ layout.heads }}u, index, is_query), row.position, thread);
  #if query_heads
  if is_query { output[(group.x * {{ query_heads }}u + index) * QUADS + thread % QUADS] = quad; }
  #endif
  #if writes_cache
  if !is_query && cached < {{ 2 * layout.heads }}u {
    cache[keys_at(row.slot, row.position, cached) + thread % QUADS] = to_stored(quad);
  }
  #endif
}
