// Flash attention for a step that is one long span. A workgroup has `tile.rows` rows (x), one query head (y) and one
// share of the positions that they see (z). row_source.wgsl merges the shares.
//
// Positions go in rounds of `keys`. A thread has four rows, as the components of its vectors: their scores for four
// keys, then their weighted sums for every `tile.lanes`th quad of the values.
#from "common.wgsl" import step_rows, multiply_add
#set writes_cache = false
#set keys = tile.lanes * 4
#set threads = tile.rows // 4 * tile.lanes
#set stage = [layout.quads, 8] | min
#set query_loads = ceil_div(tile.rows * stage, threads)
#set key_loads = ceil_div(keys * stage, threads)
#set own_quads = ceil_div(layout.quads, tile.lanes)
#import "tiles.wgsl" as tiles with context
#include "math.wgsl"
#include "cache.wgsl"
{{ step_rows() }}
{{ multiply_add() }}
var<storage, read> queries: array<vec4f>;
var<storage, read_write> output: array<vec4f>;

// [quad][row or key], for `stage` quads of the head at a time.
var<workgroup> query_tile: array<vec4f, {{ stage * (tile.rows + 1) }}>;
var<workgroup> key_tile: array<vec4f, {{ stage * (keys + 1) }}>;
// [row lane][key]
var<workgroup> weights: array<vec4f, {{ tile.rows // 4 * (keys + 1) }}>;
var<workgroup> lane_totals: array<vec4f, {{ threads }}>;

// Rows and positions past the end repeat the last one, so that nothing stale is ever read.
#macro fetch(first_quad)
      #for j in range(query_loads)
      next_query{{ j }} = queries[query_at{{ j }} + min({{ first_quad }} + staged_quad{{ j }}, QUADS - 1u)];
      #endfor
      #for j in range(key_loads)
      next_key{{ j }} = cache[key_at{{ j }} + min({{ first_quad }} + staged_quad{{ j }}, QUADS - 1u)];
      #endfor
#endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
{{ tiles.attention_tile(keys) }}
  let lane = thread % {{ tile.lanes }}u;
  let row_lane = thread / {{ tile.lanes }}u;
  let own_rows = row_lane * 4u + vec4u(0u, 1u, 2u, 3u);
  #for bound, function in [("oldest", "first_visible"), ("newest", "last_visible")]
  let {{ bound }} = vec4u({% for m in range(4) %}{{ function }}(step_rows[first_row + min(own_rows[{{ m }}], last_row)]), {% endfor %});
  #endfor

  #for j in range([query_loads, key_loads] | max)
  let staged_quad{{ j }} = (thread + {{ j * threads }}u) % {{ stage }}u;
  let staged_row{{ j }} = (thread + {{ j * threads }}u) / {{ stage }}u;
  #endfor
  #for j in range(query_loads)
  let query_at{{ j }} = ((first_row + min(staged_row{{ j }}, last_row)) * {{ query_heads }}u + group.y) * QUADS;
  var next_query{{ j }}: vec4f;
  #endfor
  var highest = vec4f(LOWEST);
  var mass = vec4f();
  #for j in range(own_quads)
  #for m in range(4)
  var sum{{ m }}_{{ j }} = vec4f();
  #endfor
  #endfor

  for (var round_start = start; round_start < end; round_start += {{ keys }}u) {
    #for j in range(key_loads)
    let key_at{{ j }} = keys_at(row.slot, min(round_start + staged_row{{ j }}, end - 1u), cache_head);
    var next_key{{ j }}: Stored;
    #endfor
    #for n in range(4)
    var score{{ n }} = vec4f();
    #endfor
{{ fetch("0u") }}
    for (var first_quad = 0u; first_quad < QUADS; first_quad += {{ stage }}u) {
      #for j in range(query_loads)
      if staged_row{{ j }} < {{ tile.rows }}u {
        query_tile[staged_quad{{ j }} * {{ tile.rows + 1 }}u + staged_row{{ j }}] =
          {{ "select(vec4f(), next_query%d, first_quad + staged_quad%d < QUADS)" % (j, j) if layout.quads % stage else "next_query%d" % j }};
      }
      #endfor
      #for j in range(key_loads)
      if staged_row{{ j }} < {{ keys }}u { key_tile[staged_quad{{ j }} * {{ keys + 1 }}u + staged_row{{ j }}] = from_stored(next_key{{ j }}); }
      #endfor
      workgroupBarrier();
      if first_quad + {{ stage }}u < QUADS {
{{ fetch("first_quad + %du" % stage) }}
      }
      #for quad in range(stage)
      {
        #for m in range(4)
        let query{{ m }} = query_tile[{{ quad * (tile.rows + 1) }}u + own_rows[{{ m }}]];
        #endfor
        #for n in range(4)
        let key{{ n }} = key_tile[{{ quad * (keys + 1) + n * tile.lanes }}u + lane];
        score{{ n }} = vec4f({% for m in range(4) %}multiply_add(query{{ m }}, key{{ n }}, score{{ n }}[{{ m }}]), {% endfor %});
        #endfor
      }
      #endfor
      workgroupBarrier();
    }

    #for n in range(4)
    score{{ n }} *= {{ scale | f32 }};
    #if soft_cap
    score{{ n }} = vec4f({% for m in range(4) %}apply_tanh(score{{ n }}[{{ m }}] / {{ soft_cap | f32 }}), {% endfor %}) * {{ soft_cap | f32 }};
    #endif
    let position{{ n }} = vec4u(round_start + {{ n * tile.lanes }}u + lane);
    score{{ n }} = select(score{{ n }}, vec4f(LOWEST), (position{{ n }} < oldest) | (position{{ n }} > newest));
    #endfor
    lane_totals[thread] = max(max(score0, score1), max(score2, score3));
    workgroupBarrier();
    let before = highest;
    #for other in range(tile.lanes)
    highest = max(highest, lane_totals[thread - lane + {{ other }}u]);
    #endfor
    // A row that has seen nothing yet gathers weights of 1, which a real score later scales to 0.
    let decay = exp(before - highest);
    mass *= decay;
    #for n in range(4)
    score{{ n }} = exp(score{{ n }} - highest);
    mass += score{{ n }};
    weights[row_lane * {{ keys + 1 }}u + {{ n * tile.lanes }}u + lane] = score{{ n }};
    #endfor
    #for j in range(own_quads)
    #for m in range(4)
    sum{{ m }}_{{ j }} *= decay[{{ m }}];
    #endfor
    #endfor
    workgroupBarrier();

    for (var key = 0u; key < min({{ keys }}u, end - round_start); key += 4u) {
      #for n in range(4)
      {
        let weight = weights[row_lane * {{ keys + 1 }}u + key + {{ n }}u];
        let at = keys_at(row.slot, min(round_start + key + {{ n }}u, end - 1u), cache_head) + VALUES;
        #for j in range(own_quads)
        let value{{ j }} = from_stored(cache[at + min(lane + {{ j * tile.lanes }}u, QUADS - 1u)]);
        #for m in range(4)
        sum{{ m }}_{{ j }} += value{{ j }} * weight[{{ m }}];
        #endfor
        #endfor
      }
      #endfor
    }
  }

  lane_totals[thread] = mass;
  workgroupBarrier();
  mass = {% for other in range(tile.lanes) %}lane_totals[thread - lane + {{ other }}u]{{ " + " if not loop.last }}{% endfor %};
  #for m in range(4)
  if own_rows[{{ m }}] <= last_row {
    let at = (((first_row + own_rows[{{ m }}]) * {{ tile.splits }}u + group.z) * {{ query_heads }}u + group.y) * (QUADS + 1u);
    #for j in range(own_quads)
    if lane + {{ j * tile.lanes }}u < QUADS { output[at + lane + {{ j * tile.lanes }}u] = sum{{ m }}_{{ j }}; }
    #endfor
    if lane == 0u { output[at + QUADS] = vec4f(highest[{{ m }}], mass[{{ m }}], 0.0, 0.0); }
  }
  #endfor
}
