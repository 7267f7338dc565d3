// The work between two matrix products, for one row and by one workgroup:
//
//   x, or the merge of attention's splits -> chain -> branch norm -> add the residual -> chain (and store that sum)
//   -> norm -> chain
//
// Every stage is optional. `compute_row` leaves quad `thread + J * threads` in `rowJ`, with zeros past the row's end.
// Its caller's statements come after its loads. With `defers`, it does not divide by the last norm's root mean square,
// and only offers the squares to `row_sum`.
#from "common.wgsl" import chain, reader, writer, reduction

#macro declarations(source, threads)
#set guard = source.width % (4 * threads) != 0
#if source.splits
#set quads = ceil_div(source.head_size, 4)
#set heads = source.width // source.head_size
// [row][split][head]: the unnormalised quads, then (highest score, sum of weights).
var<storage, read> x: array<vec4f>;
fn merged_quad(row: u32, head: u32, quad: u32) -> vec4f {
  if head >= {{ heads }}u { return vec4f(); }
  let first = (row * {{ source.splits * heads }}u + head) * {{ quads + 1 }}u;
  var highest = LOWEST;
  #for split in range(source.splits)
  let totals{{ split }} = x[first + {{ split * heads * (quads + 1) + quads }}u].xy;
  let part{{ split }} = x[first + {{ split * heads * (quads + 1) }}u + quad];
  highest = max(highest, totals{{ split }}.x);
  #endfor
  var merged = vec4f();
  var mass = 0.0;
  #for split in range(source.splits)
  let weight{{ split }} = exp(totals{{ split }}.x - highest);
  merged += part{{ split }} * weight{{ split }};
  mass += totals{{ split }}.y * weight{{ split }};
  #endfor
  return merged / mass;
}
fn x_quad(row: u32, quad: u32) -> vec4f {
  #if source.head_size % 4 == 0
  return merged_quad(row, quad / {{ quads }}u, quad % {{ quads }}u);
  #else
  var value: vec4f;
  for (var i = 0u; i < 4u; i++) {
    let element = (quad * 4u + i) % {{ source.head_size }}u;
    // Shifted in, because FXC cannot store to a component that a variable picks.
    value = vec4f(value.yzw, merged_quad(row, (quad * 4u + i) / {{ source.head_size }}u, element / 4u)[element % 4u]);
  }
  return value;
  #endif
}
#else
{{ reader("x", source.width, guard) }}
#endif
#if source.adds_residual
{{ reader("residual", source.width, guard) }}
{{ writer("sum", source.width) }}
#endif
#for name in ["x_chain", "sum_chain", "last_chain"] if source[name]
{{ chain(name, source[name]) }}
#endfor
#if source.norm or source.branch_norm
{{ reduction("row_sum", "sum", threads, [threads, ceil_div(source.width, 4)] | min, single=true) }}
#endif
#endmacro

#macro norm_factor(source, norm, squares)
inverseSqrt({{ squares }} / {{ source.width }}.0 + {{ norm.epsilon | f32 }})
{%- endmacro %}

#macro normalise(name, norm, source, count, defers=false)
  #if norm.bias is not none
  let {{ name }}_mean = row_sum(dot({% for j in range(count) %}row{{ j }}{{ " + " if not loop.last }}{% endfor %}, vec4f(1.0)), thread) / {{ source.width }}.0;
  #for j in range(count)
  row{{ j }} -= {{ name }}_mean * inside{{ j }};
  #endfor
  #endif
  let {{ name }}_squares = {% for j in range(count) %}dot(row{{ j }}, row{{ j }}){{ " + " if not loop.last }}{% endfor %};
  #if defers
  row_sum_offer({{ name }}_squares, thread);
  #else
  let {{ name }}_factor = {{ norm_factor(source, norm, "row_sum(%s_squares, thread)" % name) }};
  #endif
  #for j in range(count)
  row{{ j }} *= {{ name }}_gain{{ j }}{{ " * %s_factor" % name if not defers }};
  #if norm.bias is not none
  row{{ j }} += {{ name }}_bias{{ j }} * inside{{ j }};
  #endif
  #endfor
#endmacro

#macro apply(name, source, j)
  {{ "row%d = select(vec4f(), %s_quad(row%d), inside%d > vec4f());" % (j, name, j, j) if source[name] }}
#endmacro

#macro compute_row(source, threads, row, stores_sum, defers=false)
#set count = ceil_div(source.width, 4 * threads)
  // Every load comes before the first barrier, so that their latencies overlap.
  #for j in range(count)
  var row{{ j }} = x_quad({{ row }}, thread + {{ j * threads }}u);
  #if source.adds_residual
  let residual{{ j }} = residual_quad({{ row }}, thread + {{ j * threads }}u);
  #endif
  let inside{{ j }} = vec4f((thread + {{ j * threads }}u) * 4u + vec4u(0u, 1u, 2u, 3u) < vec4u({{ source.width }}u));
  #for name, norm in [("branch", source.branch_norm), ("final", source.norm)] if norm
  #for part, first in [("gain", norm.gain), ("bias", norm.bias)] if first is not none
  let {{ name }}_{{ part }}{{ j }} = constants[{{ first // 4 }}u + min(thread + {{ j * threads }}u, {{ (source.width - 1) // 4 }}u)];
  #endfor
  #endfor
  #endfor
{{ caller() if caller is defined }}
  #for j in range(count)
{{ apply("x_chain", source, j) }}
  #endfor
{{ normalise("branch", source.branch_norm, source, count) if source.branch_norm }}
  #for j in range(count) if source.adds_residual
  row{{ j }} += residual{{ j }};
{{ apply("sum_chain", source, j) }}
  if {{ stores_sum }} { store_sum({{ row }}, thread + {{ j * threads }}u, row{{ j }}); }
  #endfor
{{ normalise("final", source.norm, source, count, defers) if source.norm }}
  #for j in range(count)
{{ apply("last_chain", source, j) }}
  #endfor
#endmacro
