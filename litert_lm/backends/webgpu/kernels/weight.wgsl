// Decodes a weight matrix of any format, for every kernel that reads one.
//
// The matrix is row-major, as files store it, with rows padded to whole blocks of 32 elements. `fetch_block` only
// loads, so that a kernel can do other work until it needs `unpack_block`. `codes_Q` and `values_Q` then give the
// block's quad Q before and after scaling.

#set words = format.bits
#set vector = 4 if words >= 4 else words
const BLOCKS = {{ format.blocks }}u;
var<storage, read> weights: array<vec{{ vector }}u>;

// Each half of a block can have its own scale and offset.
struct Block {
  #for part in range(words // vector)
  part{{ part }}: vec{{ vector }}u,
  #endfor
  scale: vec2f,
  offset: vec2f,
}

#if format.has_superblocks
#include "superblocks.wgsl"
#else
#set planes = [("scale", format.scales), ("offset", format.offsets)] | selectattr(1) | list
#set shares = 2 if format.splits_blocks else 1
#for name, kind in planes
var<storage, read> {{ name }}s: array<u32>;
#endfor

// Scales and offsets are still bits here. Halves of them are in the high part of their word where `odd` is 1.
struct Fetched { block: Block, scale: vec2u, offset: vec2u, odd: vec2u }

fn fetch_block(row: u32, block: u32) -> Fetched {
  var fetched: Fetched;
  #for part in range(words // vector)
  fetched.block.part{{ part }} = weights[(row * BLOCKS + block) * {{ words // vector }}u + {{ part }}u];
  #endfor
  #for share in range(shares) if planes
  let group{{ share }} = row * {{ format.groups }}u + min((block * 32u + {{ 16 * share }}u) / {{ format.group_size }}u, {{ format.groups - 1 }}u);
  fetched.odd[{{ share }}] = group{{ share }} % 2u;
  #for name, kind in planes
  fetched.{{ name }}[{{ share }}] = {{ name }}s[group{{ share }}{{ " / 2u" if kind == "float16" }}];
  #endfor
  #endfor
  return fetched;
}

fn unpack_block(fetched: Fetched) -> Block {
  var block = fetched.block;
  #for name, kind in planes
  block.{{ name }} = vec2f(
    #for share in range(shares)
    #if kind == "float16"
    unpack2x16float(fetched.{{ name }}[{{ share }}] >> (fetched.odd[{{ share }}] * 16u)).x,
    #else
    bitcast<f32>(fetched.{{ name }}[{{ share }}]),
    #endif
    #endfor
  );
  #endfor
  return block;
}
#endif

#macro word(index)
block.part{{ index // vector }}[{{ index % vector }}]
{%- endmacro %}

#for quad in range(8)
#set first = quad * format.bits // 8
fn codes_{{ quad }}(block: Block) -> vec4f {
  #if format.element == "float32"
  return bitcast<vec4f>(block.part{{ quad }});
  #elif format.element == "float16"
  return vec4f(unpack2x16float({{ word(first) }}), unpack2x16float({{ word(first + 1) }}));
  #elif format.element == "bfloat16"
  let pairs = vec2u({{ word(first) }}, {{ word(first + 1) }}).xxyy;
  return bitcast<vec4f>((pairs << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xffff0000u));
  #elif fast_math
  // The form below loses half a code if its subtraction is moved after the scaling.
  let shifts = vec4u({% for i in range(4) %}{{ 32 - format.bits - (quad * 4 + i) * format.bits % 32 }}u, {% endfor %});
  return vec4f(bitcast<vec4i>(vec4u({{ word(first) }}) << shifts) >> vec4u({{ 32 - format.bits }}u));
  #else
  // Each code stays where it is, under an exponent that makes its lowest bit worth 1. That spares a slow conversion.
  var codes: vec4f;
  #for i in range(4)
  #set bit = (quad * 4 + i) * format.bits % 32
  #set place = 2 ** (bit % 16)
  #set half = 2 ** (format.bits - 1)
  codes[{{ i }}] = bitcast<f32>((({{ word(first) }} >> {{ bit // 16 * 16 }}u) & {{ (2 * half - 1) * place }}u)
    ^ {{ (150 - bit % 16) * 2 ** 23 + half * place }}u) - {{ 2 ** 23 // place + half }}.0;
  #endfor
  return codes;
  #endif
}
fn values_{{ quad }}(block: Block) -> vec4f {
  return codes_{{ quad }}(block)
    {{- " * block.scale[%d]" % (quad // 4) if format.scales }}{{ " + block.offset[%d]" % (quad // 4) if format.offsets }};
}
#endfor
