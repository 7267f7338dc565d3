// The end of every matrix product: bias, gate and store.
//
// A gated matrix has two halves, and column c of the output is the product of row c of each, with a chain on both
// and on the result.
#from "common.wgsl" import chain, constants
#set aligned = stores == "quads" and target.columns % 4 == 0 and target.first_column % 4 == 0 and target.stride % 4 == 0

const OUTPUTS = {{ target.columns }}u;
var<storage, read_write> output: array<{{ "vec4f" if aligned else "u32" if stores == "bytes" else "f32" }}>;
{{ constants() }}
#for statements in target.gate or ()
{{ chain("gate_chain" ~ loop.index0, statements) }}
#endfor

// The weight row behind a column. `half` is 0 for a plain matrix.
fn weight_row(column: u32, half: u32) -> u32 { return min(column, OUTPUTS - 1u) + half * OUTPUTS; }

fn biased(sum: f32, column: u32, half: u32) -> f32 {
  #if target.bias is not none
  return sum + constant({{ target.bias + target.first_column }}u + weight_row(column, half));
  #else
  return sum;
  #endif
}

fn finish(column: u32, sum: f32{{ ", gated: f32" if target.gate }}) -> f32 {
  #if target.gate
  return gate_chain2(gate_chain0(biased(sum, column, 0u)) * gate_chain1(biased(gated, column, 1u)));
  #else
  return biased(sum, column, 0u);
  #endif
}

#if stores == "quads"
fn store_products(row: u32, column: u32, sums: vec4f{{ ", gated: vec4f" if target.gate }}) {
  let at = row * {{ target.stride }}u + {{ target.first_column }}u + column;
  let results = vec4f({% for i in range(4) %}finish(column + {{ i }}u, sums[{{ i }}]{{ ", gated[%d]" % i if target.gate }}), {% endfor %});
  #if aligned
  if column < OUTPUTS { output[at / 4u] = results; }
  #else
  for (var i = 0u; i < 4u && column + i < OUTPUTS; i++) { output[at + i] = results[i]; }
  #endif
}
#elif stores == "floats"
fn store_product(row: u32, column: u32, sum: f32{{ ", gated: f32" if target.gate }}) {
  if column >= OUTPUTS { return; }
  output[row * {{ target.stride }}u + {{ target.first_column }}u + column] = finish(column, sum{{ ", gated" if target.gate }});
}
#endif
