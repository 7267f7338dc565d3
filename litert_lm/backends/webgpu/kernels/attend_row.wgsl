// Attention for rows taken one by one. A workgroup has one row (x), `tile.heads` query heads that share a cache head
// (y), and one share of the visible positions (z). row_source.wgsl merges the shares.
//
// Positions go in rounds of `keys`. For scores, `tile.lanes` threads share `tile.depth` keys. For the weighted sum, a
// thread has one quad of every `key_lanes`th value and its own running softmax; those meet at the end.
//
// With `parts`, the kernel first makes its own heads, and writes the row's key and value to the cache.
#from "common.wgsl" import step_rows, multiply_add
#set threads = tile.threads
#set writes_cache = parts | length == 3
#set keys_across = threads // tile.lanes
#set keys = keys_across * tile.depth
#set key_lanes = [threads // layout.quads, keys] | min
#set key_loads = ceil_div(layout.quads, tile.lanes)
#set value_loads = ceil_div(keys, key_lanes)
#set group_size = query_heads // layout.heads
#include "math.wgsl"
#include "cache.wgsl"
#if parts
#include "heads.wgsl"
#else
var<storage, read> queries: array<vec4f>;
#endif
{{ step_rows() }}
{{ multiply_add() }}
var<storage, read_write> output: array<vec4f>;

var<workgroup> query: array<vec4f, {{ tile.heads * layout.quads }}>;
var<workgroup> lane_scores: array<f32, {{ tile.heads * tile.depth * threads }}>;
var<workgroup> scores: array<f32, {{ tile.heads * keys }}>;
var<workgroup> lane_sums: array<vec4f, {{ key_lanes * layout.quads }}>;
var<workgroup> lane_totals: array<vec2f, {{ key_lanes }}>;
#if writes_cache
var<workgroup> fresh: array<Stored, {{ 2 * layout.quads }}>;
#endif

// Positions past the end repeat the last one, so that nothing stale is ever read.
#macro fetch(start)
    #for d in range(tile.depth)
    {
      let at = keys_at(row.slot, min({{ start }} + score_key + {{ d * keys_across }}u, end - 1u), cache_head);
      #for j in range(key_loads)
      key{{ d * key_loads + j }} = cache[at + min(score_lane + {{ j * tile.lanes }}u, QUADS - 1u)];
      #endfor
    }
    #endfor
    #for j in range(value_loads)
    value{{ j }} = cache[keys_at(row.slot, min({{ start }} + key_lane + {{ j * key_lanes }}u, end - 1u), cache_head) + VALUES + quad];
    #endfor
#endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let row = step_rows[group.x];
  let first_head = group.y * {{ tile.heads }}u;
  let cache_head = first_head / {{ group_size }}u;
  let first = first_visible(row);
  let share = (last_visible(row) - first) / {{ tile.splits }}u + 1u;
  var round_start = first + group.z * share;
  let end = min(round_start + share, last_visible(row) + 1u);
  let score_key = thread / {{ tile.lanes }}u;
  let score_lane = thread % {{ tile.lanes }}u;
  let key_lane = thread / QUADS;
  let quad = thread % QUADS;

  #for j in range(tile.depth * key_loads)
  var key{{ j }}: Stored;
  #endfor
  #for j in range(value_loads)
  var value{{ j }}: Stored;
  #endfor
{{ fetch("round_start") }}

  #if parts
  #set heads_per_pass = threads // layout.quads
  #for pass_start in range(0, tile.heads + (2 if writes_cache else 0), heads_per_pass)
  {
    let index = select(3u + {{ tile.heads }}u, {{ pass_start }}u + key_lane, key_lane < {{ heads_per_pass }}u);
    let part = max(index + 1u, {{ tile.heads }}u) - {{ tile.heads }}u;
    let made = make_quad(group.x, part, select(cache_head, first_head + index, part == 0u), row.position, thread);
    if part == 0u { query[index * QUADS + quad] = made; }
    #if writes_cache
    if part == 1u || part == 2u {
      fresh[(part - 1u) * QUADS + quad] = to_stored(made);
      if group.z == 0u && first_head % {{ group_size }}u == 0u {
        cache[keys_at(row.slot, row.position, cache_head) + (part - 1u) * VALUES + quad] = to_stored(made);
      }
    }
    #endif
  }
  #endfor
  #else
  for (var at = thread; at < {{ tile.heads }}u * QUADS; at += {{ threads }}u) {
    query[at] = queries[(group.x * {{ query_heads }}u + first_head) * QUADS + at];
  }
  #endif
  workgroupBarrier();

  #for h in range(tile.heads)
  var highest{{ h }} = LOWEST;
  var mass{{ h }} = 0.0;
  var sum{{ h }} = vec4f();
  #endfor
  while round_start < end {
    #if writes_cache
    // Another workgroup may not have written this row's own entry yet. A round may load more values than keys.
    if min(round_start + {{ value_loads * key_lanes }}u, end) > row.position {
      #for d in range(tile.depth)
      if round_start + score_key + {{ d * keys_across }}u >= row.position {
        #for j in range(key_loads)
        key{{ d * key_loads + j }} = fresh[min(score_lane + {{ j * tile.lanes }}u, QUADS - 1u)];
        #endfor
      }
      #endfor
      #for j in range(value_loads)
      if round_start + key_lane + {{ j * key_lanes }}u >= row.position { value{{ j }} = fresh[QUADS + quad]; }
      #endfor
    }
    #endif
    // The next round's entries travel meanwhile.
    #for j in range(tile.depth * key_loads)
    let held_key{{ j }} = key{{ j }};
    #endfor
    #for j in range(value_loads)
    let held_value{{ j }} = value{{ j }};
    #endfor
    if round_start + {{ keys }}u < end {
{{ fetch("round_start + %du" % keys) }}
    }

    #for h in range(tile.heads)
    #for d in range(tile.depth)
    {
      var score = vec2f();
      #for j in range(key_loads)
      if score_lane + {{ j * tile.lanes }}u < QUADS {
        score[{{ j % 2 }}] = multiply_add(from_stored(held_key{{ d * key_loads + j }}), query[{{ h * layout.quads + j * tile.lanes }}u + score_lane], score[{{ j % 2 }}]);
      }
      #endfor
      lane_scores[{{ (h * tile.depth + d) * threads }}u + thread] = score.x + score.y;
    }
    #endfor
    #endfor
    workgroupBarrier();
    #for first_score in range(0, tile.heads * keys, threads)
    if thread + {{ first_score }}u < {{ tile.heads * keys }}u {
      let at = thread + {{ first_score }}u;
      let score = ({% for lane in range(tile.lanes) %}lane_scores[at * {{ tile.lanes }}u + {{ lane }}u]{{ " + " if not loop.last }}{% endfor %}) * {{ scale | f32 }};
      scores[at] = select(LOWEST, {{ "apply_tanh(score / %s) * %s" % (soft_cap | f32, soft_cap | f32) if soft_cap else "score" }}, round_start + at % {{ keys }}u < end);
    }
    #endfor
    workgroupBarrier();

    #for h in range(tile.heads)
    {
      var highest = highest{{ h }};
      #for j in range(value_loads)
      let score{{ j }} = select(LOWEST, scores[{{ h * keys }}u + min(key_lane + {{ j * key_lanes }}u, {{ keys - 1 }}u)], key_lane + {{ j * key_lanes }}u < {{ keys }}u);
      highest = max(highest, score{{ j }});
      #endfor
      // A lane that has seen nothing yet gathers weights of 1, which a real score later scales to 0.
      let decay = exp(highest{{ h }} - highest);
      highest{{ h }} = highest;
      mass{{ h }} *= decay;
      sum{{ h }} *= decay;
      #for j in range(value_loads)
      let weight{{ j }} = exp(score{{ j }} - highest);
      mass{{ h }} += weight{{ j }};
      sum{{ h }} += from_stored(held_value{{ j }}) * weight{{ j }};
      #endfor
    }
    #endfor

    round_start += {{ keys }}u;
  }

  #for h in range(tile.heads)
  {{ "workgroupBarrier();" if h }}
  if key_lane < {{ key_lanes }}u {
    lane_sums[thread] = sum{{ h }};
    if quad == 0u { lane_totals[key_lane] = vec2f(highest{{ h }}, mass{{ h }}); }
  }
  workgroupBarrier();
  if thread < QUADS {
    var highest = LOWEST;
    #for lane in range(key_lanes)
    highest = max(highest, lane_totals[{{ lane }}].x);
    #endfor
    var sum = vec4f();
    var mass = 0.0;
    #for lane in range(key_lanes)
    let weight{{ lane }} = exp(lane_totals[{{ lane }}].x - highest);
    sum += lane_sums[{{ lane }}u * QUADS + thread] * weight{{ lane }};
    mass += lane_totals[{{ lane }}].y * weight{{ lane }};
    #endfor
    let at = ((group.x * {{ tile.splits }}u + group.z) * {{ query_heads }}u + first_head + {{ h }}u) * (QUADS + 1u);
    output[at + thread] = sum;
    if thread == 0u { output[at + QUADS] = vec4f(highest, mass, 0.0, 0.0); }
  }
  #endfor
}
