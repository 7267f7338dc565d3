// Products by int8 dot products. Inputs are rounded in blocks of 32, each with its factors: (scale, sum of the block).
//
// Narrow weight codes become bytes by a shift and a mask, which takes every second or fourth code of a word. So inputs
// are packed in that same order, which depends on the `bits` of the weights that they will meet.

// Declares shared memory for so many blocks. `NAME_stage` puts a quad there, and after a barrier `NAME_word` packs a
// word. Values that are int8 codes already, times the constant at `step`, keep those codes.
#from "common.wgsl" import total
#macro packer(name, blocks, bits, step)
#set spread = 8 // bits
var<workgroup> {{ name }}_quads: array<vec4f, {{ blocks * 8 }}>;
// As bits, which order as magnitudes do, but with infinity and NaN on top. max would drop a float's NaN.
var<workgroup> {{ name }}_peaks: array<u32, {{ blocks * 8 }}>;
var<workgroup> {{ name }}_sums: array<f32, {{ blocks * 8 }}>;
fn {{ name }}_stage(at: u32, quad: vec4f) {
  let sizes = bitcast<vec4u>(quad) & vec4u(0x7fffffffu);
  {{ name }}_quads[at] = quad;
  {{ name }}_peaks[at] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
  {{ name }}_sums[at] = (quad.x + quad.y) + (quad.z + quad.w);
}
struct {{ name }}_result { bytes: u32, factors: vec2f }
fn {{ name }}_word(word: u32) -> {{ name }}_result {
  let first = word & ~7u;
  let peak = {{ total("max", name ~ "_peaks", "first", 8) }};
  let scale = {{ "max(bitcast<f32>(peak), 1e-30) / 127.0" if step is none else "constant(%du)" % step }};
  #for q in range(spread)
  let near{{ q }} = {{ name }}_quads[word / {{ spread }}u * {{ spread }}u + {{ q }}u];
  #endfor
  #if spread == 1
  let own = near0;
  #elif spread == 2
  let own = select(vec4f(near0.xz, near1.xz), vec4f(near0.yw, near1.yw), word % 2u == 1u);
  #else
  let own = vec4f(near0[word % 4u], near1[word % 4u], near2[word % 4u], near3[word % 4u]);
  #endif
  let bytes = (bitcast<vec4u>(vec4i(round(own * (1.0 / scale)))) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
  // The conversion drops a NaN, so the scale must carry it on.
  let poison = select(0u, 0x7fc00000u, peak >= 0x7f800000u);
  let sum = {{ total("sum", name ~ "_sums", "first", 8) }};
  return {{ name }}_result(bytes.x | bytes.y | bytes.z | bytes.w, vec2f(bitcast<f32>(bitcast<u32>(scale) | poison), sum));
}
#endmacro

// Needs weight.wgsl.
#macro products(format)
#set spread = 8 // format.bits
alias InputFactors = {{ "vec2f" if format.offsets else "f32" }};
#set factors = ["scale.x"] + ["scale.y"] * format.splits_blocks + (["block.offset.x"] if format.offsets else [])
alias WeightFactors = {{ "vec%df" % (factors | length) if factors[1:] else "f32" }};
fn input_factors(factors: vec2f) -> InputFactors { return factors{{ "" if format.offsets else ".x" }}; }

// Each code lands in the high bits of its byte, with its sign, and the scale makes up for that.
fn weight_factors(block: Block) -> WeightFactors {
  let scale = block.scale / {{ 2 ** (8 - format.bits) }}.0;
  return WeightFactors({{ factors | join(", ") }});
}
#for half in range(2)
fn weight_bytes_{{ half }}(block: Block) -> vec4u {
  #if format.bits == 8
  return block.part{{ half }};
  #elif format.bits == 4
  return (block.part0.{{ "zzww" if half else "xxyy" }} << vec4u(4u, 0u, 4u, 0u)) & vec4u(0xf0f0f0f0u);
  #else
  return (vec4u(block.part0[{{ half }}]) << vec4u(6u, 4u, 2u, 0u)) & vec4u(0xc0c0c0c0u);
  #endif
}
#endfor

fn dot_bytes(a: vec4u, b: vec4u, sum: i32) -> i32 {
  return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn add_block(sum: f32, x0: vec4u, x1: vec4u, xf: InputFactors, w0: vec4u, w1: vec4u, wf: WeightFactors) -> f32 {
  #if format.splits_blocks
  let scaled = fma(f32(dot_bytes(x0, w0, 0)), wf.x, f32(dot_bytes(x1, w1, 0)) * wf.y);
  return fma(scaled, {{ "xf.x, fma(xf.y, wf.z, sum)" if format.offsets else "xf, sum" }});
  #elif format.offsets
  return fma(f32(dot_bytes(x1, w1, dot_bytes(x0, w0, 0))), xf.x * wf.x, fma(xf.y, wf.y, sum));
  #else
  return fma(f32(dot_bytes(x1, w1, dot_bytes(x0, w0, 0))), xf * wf, sum);
  #endif
}
#endmacro
