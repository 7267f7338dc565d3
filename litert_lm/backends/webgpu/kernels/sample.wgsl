// What the sampling kernels share. backends/sampling.py is the same choice on the host.
//
// A draw is the token with the highest score, logit + temperature * Gumbel noise, among those that the filters keep.
#from "common.wgsl" import step_rows
#include "math.wgsl"
{{ step_rows() }}
const VOCABULARY = {{ vocabulary }}u;
const CHUNKS = {{ ceil_div(vocabulary, chunk_size) }}u;
const CHUNK_QUADS = {{ chunk_size // 4 }}u;

struct Pick {
  temperature: f32, top_k: u32, top_p: f32, min_p: f32, seed: u32,
  repetition_penalty: f32, presence_penalty: f32, frequency_penalty: f32, penalty_start: u32,
  ngram_size: u32, ngram_start: u32, masked: u32, forced: i32,
}
var<storage, read> picks: array<Pick>;

// A run of adjacent tokens. Raw figures are the model's own; the others are after penalties and masks.
// A mass is the sum of exp((logit - highest) / temperature), with a temperature of 1 for the raw one.
struct Chunk { raw_highest: f32, highest: f32, best_score: f32, not_finite: f32, raw_mass: f32, mass: f32, best: u32 }

// A mark counts a token's uses, and has this bit set if it would repeat an n-gram.
const BANNED = 0x80000000u;

fn scramble(seed: vec4u) -> vec4u {
  var bits = (seed ^ (seed >> vec4u(16u))) * 0x85ebca6bu;
  bits = (bits ^ (bits >> vec4u(13u))) * 0xc2b2ae35u;
  return bits ^ (bits >> vec4u(16u));
}

fn tokens_of(quad: u32) -> vec4u { return quad * 4u + vec4u(0u, 1u, 2u, 3u); }

fn scores_of(logits: vec4f, quad: u32, pick: Pick, position: u32) -> vec4f {
  if pick.temperature == 0.0 { return logits; }
  let stream = scramble(scramble(vec4u(pick.seed ^ 0x9e3779b9u)) + position);
  let bits = scramble(scramble(tokens_of(quad) + stream) ^ stream);
  let chance = min((vec4f(bits) + 0.5) / 4294967296.0, vec4f(0.99999994));
  let noise = -log(-vec4f(log1p(-chance.x), log1p(-chance.y), log1p(-chance.z), log1p(-chance.w)));
  return select(logits + pick.temperature * noise, vec4f(LOWEST), logits == vec4f(LOWEST));
}

fn mass_of(logits: vec4f, highest: f32, temperature: f32) -> vec4f {
  return select(exp((logits - highest) / max(temperature, 1e-30)), vec4f(), logits == vec4f(LOWEST));
}

fn largest(quad: vec4f) -> f32 { return max(max(quad.x, quad.y), max(quad.z, quad.w)); }
fn total(quad: vec4f) -> f32 { return dot(quad, vec4f(1.0)); }

// A quad as a chunk of its own.
fn summarise(raw: vec4f, logits: vec4f, quad: u32, pick: Pick, position: u32) -> Chunk {
  let scores = scores_of(logits, quad, pick, position);
  let best = select(select(select(3u, 2u, scores.z == largest(scores)), 1u, scores.y == largest(scores)), 0u, scores.x == largest(scores));
  let not_finite = any((bitcast<vec4u>(raw) & vec4u(0x7f800000u)) == vec4u(0x7f800000u));
  return Chunk(
    largest(raw), largest(logits), largest(scores), f32(not_finite), total(mass_of(raw, largest(raw), 1.0)),
    total(mass_of(logits, largest(logits), pick.temperature)), quad * 4u + best,
  );
}

const EMPTY = Chunk(LOWEST, LOWEST, LOWEST, 0.0, 0.0, 0.0, 0u);

// Of equal scores, the lowest token wins.
fn join(a: Chunk, b: Chunk, temperature: f32) -> Chunk {
  let raw_highest = max(a.raw_highest, b.raw_highest);
  let highest = max(a.highest, b.highest);
  let raw_decay = exp(vec2f(a.raw_highest, b.raw_highest) - raw_highest);
  let decay = mass_of(vec4f(a.highest, b.highest, LOWEST, LOWEST), highest, temperature).xy;
  let b_wins = b.best_score > a.best_score || (b.best_score == a.best_score && b.best < a.best);
  return Chunk(
    raw_highest, highest, max(a.best_score, b.best_score), max(a.not_finite, b.not_finite),
    dot(vec2f(a.raw_mass, b.raw_mass), raw_decay), dot(vec2f(a.mass, b.mass), decay), select(a.best, b.best, b_wins),
  );
}

// Joins every thread's chunk. All threads must call it, and all get the result.
var<workgroup> joined: array<Chunk, {{ threads }}>;
fn join_all(own: Chunk, temperature: f32, thread: u32) -> Chunk {
  var chunk = own;
  #for stride in [64, 16, 4, 1] if stride < threads
  joined[thread] = chunk;
  workgroupBarrier();
  if thread < {{ stride }}u {
    let far = join(joined[thread + {{ 2 * stride }}u], joined[thread + {{ 3 * stride }}u], temperature);
    chunk = join(join(chunk, joined[thread + {{ stride }}u], temperature), far, temperature);
  }
  workgroupBarrier();
  #endfor
  if thread == 0u { joined[0] = chunk; }
  return workgroupUniformLoad(&joined[0]);
}
