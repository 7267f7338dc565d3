// attend_tile.wgsl on the GPU's matrix units. A workgroup is four subgroups, with two matrices' worth of rows, and takes
// as many positions in a round. For scores a subgroup has half the rows and half the keys; for the weighted sum, half
// the rows and half of each value.
//
// A matrix's rows cannot be rescaled in place, so there is no running softmax: a first pass finds each highest score.
//
// A head need not be an even number of matrices. For scores it is padded with zeros. For the weighted sum its last
// matrices overlap, and write the same values twice.
#from "common.wgsl" import step_rows
#include "matrix.wgsl"
#set writes_cache = false
#set side = tile.side
#set keys = tile.rows
#set threads = 4 * tile.subgroup_size
#set vectors = layout.quads // 2
#set depth = ceil_div(layout.head_size, side)
#set stride = depth * side // 8 + 1
#set loads = ceil_div(keys * vectors, threads)
#set lanes = threads // tile.rows
#set own_keys = keys // lanes
#set score_stride = keys + 4
#set weight_stride = keys // 2 + 4
#set across = ceil_div(depth, 2)
#import "tiles.wgsl" as tiles with context
#include "math.wgsl"
#include "cache.wgsl"
{{ step_rows() }}
var<storage, read> queries: array<vec4f>;
var<storage, read_write> output: array<vec4f>;

// The queries at first; then each round's keys, and its values.
var<workgroup> staged: array<vec4u, {{ keys * stride }}>;
var<workgroup> scores: array<f32, {{ tile.rows * score_stride }}>;
var<workgroup> weights: array<u32, {{ tile.rows * weight_stride }}>;
var<workgroup> lane_totals: array<f32, {{ threads }}>;

// Positions past the end repeat the last one, so that nothing stale is ever read.
#macro fetch(first_position, part)
    #for j in range(loads)
    {
      let at = keys_at(row.slot, min({{ first_position }} + item{{ j }} / {{ vectors }}u, end - 1u), cache_head) + {{ part }} + item{{ j }} % {{ vectors }}u * 2u;
      next{{ j }} = vec4u(cache[at], cache[at + 1u]);
    }
    #endfor
#endmacro

#macro stage()
    #for j in range(loads)
    staged[item{{ j }} + item{{ j }} / {{ vectors }}u * {{ stride - vectors }}u] = next{{ j }};
    #endfor
    workgroupBarrier();
#endmacro

// Where this subgroup's nth matrix begins in a value, in vectors of eight.
#macro value_vector(n)
#set unclamped = "(matrix_half * %du + %du)" % (across * side // 8, n * side // 8)
{{ unclamped if (across + n + 1) * side <= layout.head_size else "min(%s, %du)" % (unclamped, vectors - side // 8) -}}
#endmacro

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_invocation_id) subgroup_lane: u32) {
  let thread = subgroup * {{ tile.subgroup_size }}u + subgroup_lane;
{{ tiles.attention_tile(keys) }}
  let matrix_row = subgroup / 2u * {{ side }}u;
  let matrix_half = subgroup % 2u;
  let own_row = thread / {{ lanes }}u;
  let own_key = thread % {{ lanes }}u * {{ own_keys }}u;
  let oldest = first_visible(step_rows[first_row + min(own_row, last_row)]);
  let newest = last_visible(step_rows[first_row + min(own_row, last_row)]);

  #for j in range(loads)
  let item{{ j }} = min(thread + {{ j * threads }}u, {{ keys * vectors - 1 }}u);
  let query_at{{ j }} = ((first_row + min(item{{ j }} / {{ vectors }}u, last_row)) * {{ query_heads }}u + group.y) * QUADS + item{{ j }} % {{ vectors }}u * 2u;
  var next{{ j }} = halves(queries[query_at{{ j }}], queries[query_at{{ j }} + 1u]);
  #endfor
  #for spare in range(vectors, stride - 1)
  if thread < {{ keys }}u { staged[thread * {{ stride }}u + {{ spare }}u] = vec4u(); }
  #endfor
{{ stage() }}
{{ fetch("start", "0u") }}
  #for k in range(depth)
  let query{{ k }} = subgroupMatrixLoad<Left, row_major>(&staged, matrix_row * {{ stride }}u + {{ k * side // 8 }}u, {{ stride }}u);
  #endfor
  workgroupBarrier();

  var highest = LOWEST;
  var mass = 0.0;
  #for n in range(across)
  var sums{{ n }} = Sums();
  #endfor
  #for weighs in [false, true]
  for (var round_start = start; round_start < end; round_start += {{ keys }}u) {
{{ stage() }}
    #if weighs
{{ fetch("round_start", "VALUES") }}
    #else
    let following = select(start, round_start + {{ keys }}u, round_start + {{ keys }}u < end);
{{ fetch("following", "0u") }}
    #endif
    var products = Sums();
    #for k in range(depth)
    products = subgroupMatrixMultiplyAccumulate(query{{ k }},
      subgroupMatrixLoad<Right, col_major>(&staged, matrix_half * {{ side * stride }}u + {{ k * side // 8 }}u, {{ stride }}u), products);
    #endfor
    subgroupMatrixStore<row_major>(&scores, matrix_row * {{ score_stride }}u + matrix_half * {{ side }}u, products, {{ score_stride }}u);
    workgroupBarrier();
    #for n in range(own_keys)
    var score{{ n }} = scores[own_row * {{ score_stride }}u + own_key + {{ n }}u] * {{ scale | f32 }};
    #if soft_cap
    score{{ n }} = apply_tanh(score{{ n }} / {{ soft_cap | f32 }}) * {{ soft_cap | f32 }};
    #endif
    let visible{{ n }} = round_start + own_key + {{ n }}u - oldest <= newest - oldest;
    #endfor

    #if not weighs
    #for n in range(own_keys)
    highest = max(highest, select(LOWEST, score{{ n }}, visible{{ n }}));
    #endfor
    #else
    #for n in range(0, own_keys, 2)
    let pair{{ n }} = pack2x16float(select(vec2f(), exp(vec2f(score{{ n }}, score{{ n + 1 }}) - highest), vec2(visible{{ n }}, visible{{ n + 1 }})));
    weights[own_row * {{ weight_stride }}u + (own_key + {{ n }}u) / 2u] = pair{{ n }};
    mass += dot(unpack2x16float(pair{{ n }}), vec2f(1.0));
    #endfor
{{ stage() }}
    if round_start + {{ keys }}u < end {
{{ fetch("round_start + %du" % keys, "0u") }}
    }
    #for k in range(2)
    let weights{{ k }} = subgroupMatrixLoad<Left, row_major>(&weights, matrix_row * {{ weight_stride }}u + {{ k * side // 2 }}u, {{ weight_stride }}u);
    #for n in range(across)
    sums{{ n }} = subgroupMatrixMultiplyAccumulate(weights{{ k }},
      subgroupMatrixLoad<Right, row_major>(&staged, {{ value_vector(n) }} + {{ k * side * stride }}u, {{ stride }}u), sums{{ n }});
    #endfor
    #endfor
    workgroupBarrier();
    #endif
  }

  #set total = "mass" if weighs else "highest"
  lane_totals[thread] = {{ total }};
  workgroupBarrier();
  #for other in range(lanes)
  #set value = "lane_totals[own_row * %du + %du]" % (lanes, other)
  {{ total }} = {{ value if loop.first else "mass + " ~ value if weighs else "max(highest, " ~ value ~ ")" }};
  #endfor
  workgroupBarrier();
  #endfor

  let row_stride = {{ tile.splits * query_heads }}u * (QUADS + 1u);
  let first_output = first_row * row_stride + (group.z * {{ query_heads }}u + group.y) * (QUADS + 1u);
  #for n in range(across)
  subgroupMatrixStore<row_major>(&output, first_output + matrix_row * row_stride + 2u * {{ value_vector(n) }}, sums{{ n }}, row_stride);
  #endfor
  if own_key == 0u { output[first_output + own_row * row_stride + QUADS] = vec4f(highest, mass, 0.0, 0.0); }
}
