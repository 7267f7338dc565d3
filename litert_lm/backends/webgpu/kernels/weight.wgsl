// Decodes a weight matrix of any format, for every kernel that reads one.
//
// The matrix is row-major, as files store it, with rows padded to whole blocks of 32 elements. `load_block` fetches a
// block into registers; `codes_Q` and `values_Q` give its quad Q before and after scaling.

#set words = format.bits
#set vector = 4 if words >= 4 else words
const BLOCKS = {{ format.blocks }}u;
var<storage, read> weights: array<vec{{ vector }}u>;

#macro plane(name, kind)
var<storage, read> {{ name }}s: array<{{ "u32" if kind == "float16" else "f32" }}>;
fn {{ name }}_at(row: u32, column: u32) -> f32 {
  let at = row * {{ format.groups }}u + min(column / {{ format.group_size }}u, {{ format.groups - 1 }}u);
  #if kind == "float16"
  return unpack2x16float({{ name }}s[at / 2u] >> (at % 2u * 16u)).x;
  #else
  return {{ name }}s[at];
  #endif
}
#endmacro
{{ plane("scale", format.scales) if format.scales }}
{{ plane("offset", format.offsets) if format.offsets }}

// Each half of a block can have its own scale and offset.
struct Block {
  #for part in range(words // vector)
  part{{ part }}: vec{{ vector }}u,
  #endfor
  scale: vec2f,
  offset: vec2f,
}

fn load_block(row: u32, block: u32) -> Block {
  var loaded: Block;
  #for part in range(words // vector)
  loaded.part{{ part }} = weights[(row * BLOCKS + block) * {{ words // vector }}u + {{ part }}u];
  #endfor
  #for name, kind in [("scale", format.scales), ("offset", format.offsets)] if kind
  loaded.{{ name }} = vec2f({{ name }}_at(row, block * 32u));
  #if format.splits_blocks
  loaded.{{ name }}.y = {{ name }}_at(row, block * 32u + 16u);
  #endif
  #endfor
  return loaded;
}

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
