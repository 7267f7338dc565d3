// Picks each row's token from its chunks, a workgroup for each row, and stores it with its log-probability.
//
// With `filters`: top-k, top-p and min-p all keep the logits at or above some floor. Top-k finds its floor by radix
// selection. Top-p needs no sort: the best token above the floor is the draw if the tokens above it weigh less than p;
// if not, the floor rises past it. Each pass reads only the chunks whose highest logit reaches the floor.
#from "common.wgsl" import reader, reduction
#include "sample.wgsl"
{{ reader("logits", vocabulary) }}
var<storage, read> chunks: array<Chunk>;
var<storage, read_write> history: array<i32>;
struct Picked { token: i32, log_probability: f32 }
var<storage, read_write> results: array<Picked>;

#if filters
{{ reader("adjusted", vocabulary) }}
{{ reduction("workgroup_sum", "sum", threads, threads, single=true) }}
var<workgroup> live_chunks: array<u32, CHUNKS>;
var<workgroup> live_count: atomic<u32>;
var<workgroup> digit_counts: array<atomic<u32>, 256>;
var<workgroup> sixteens: array<u32, 16>;
var<workgroup> agreed: vec2u;

// Keys are unsigned integers in the order of their floats.
fn keys_of(logits: vec4f) -> vec4u {
  let bits = bitcast<vec4u>(logits);
  return select(bits | vec4u(0x80000000u), ~bits, bits >= vec4u(0x80000000u));
}
fn key_of(logit: f32) -> u32 { return keys_of(vec4f(logit)).x; }

// Thread 0's value, in a form that control flow around barriers may depend on.
fn agree(value: u32, thread: u32) -> u32 {
  if thread == 0u { agreed.x = value; }
  return workgroupUniformLoad(&agreed).x;
}

// Lists the chunks that reach the floor, and returns how many quads they have.
fn find_live(row: u32, floor_key: u32, thread: u32) -> u32 {
  if thread == 0u { atomicStore(&live_count, 0u); }
  workgroupBarrier();
  for (var chunk = thread; chunk < CHUNKS; chunk += {{ threads }}u) {
    if key_of(chunks[row * CHUNKS + chunk].highest) >= floor_key { live_chunks[atomicAdd(&live_count, 1u)] = chunk; }
  }
  workgroupBarrier();
  return agree(atomicLoad(&live_count), thread) * CHUNK_QUADS;
}

// Runs the caller's body on each `quad` of the live chunks, with its `values`, which are LOWEST below the floor.
// Eight loads are in flight at once, because one workgroup alone is bound by their latency.
#macro each_live_quad(floor_key)
  for (var first = thread; first < live; first += {{ 8 * threads }}u) {
    #for j in range(8)
    let index{{ j }} = min(first + {{ j * threads }}u, live - 1u);
    let quad{{ j }} = live_chunks[index{{ j }} / CHUNK_QUADS] * CHUNK_QUADS + index{{ j }} % CHUNK_QUADS;
    let loaded{{ j }} = adjusted_quad(row, quad{{ j }});
    #endfor
    #for j in range(8)
    {
      let quad = quad{{ j }};
      let kept = (keys_of(loaded{{ j }}) >= vec4u({{ floor_key }})) & (tokens_of(quad) < vec4u(VOCABULARY));
      let values = select(vec4f(LOWEST), loaded{{ j }}, kept);
      if first + {{ j * threads }}u < live && any(kept) { {{ caller() }} }
    }
    #endfor
  }
#endmacro

fn count_digit(logit: f32, prefix: u32, shift: u32) {
  let digit = (key_of(logit) >> shift) - (prefix >> shift);
  if logit > LOWEST && digit < 256u { atomicAdd(&digit_counts[digit], 1u); }
}

// The key of the k-th largest logit of the live chunks, or with `live` 0, of the chunks' highest logits. Only logits
// that reach the floor count, and the result is at most the floor if there are fewer than k.
fn kth_largest(row: u32, k: u32, floor_key: u32, live: u32, thread: u32) -> u32 {
  var found = vec2u(0u, k);  // the key's leading digits, and the rank among the keys that share them
  for (var done = 0u; done < 4u; done++) {
    let shift = 24u - 8u * done;
    atomicStore(&digit_counts[thread], 0u);
    workgroupBarrier();
    for (var chunk = thread; live == 0u && chunk < CHUNKS; chunk += {{ threads }}u) {
      count_digit(chunks[row * CHUNKS + chunk].highest, found.x, shift);
    }
    #call each_live_quad("floor_key")
      for (var i = 0; i < 4; i++) { count_digit(values[i], found.x, shift); }
    #endcall
    workgroupBarrier();
    var above = 0u;
    #for i in range(1, 16)
    if thread % 16u < {{ i }}u { above += atomicLoad(&digit_counts[thread / 16u * 16u + {{ i }}u]); }
    #endfor
    let own = atomicLoad(&digit_counts[thread]);
    if thread % 16u == 0u { sixteens[thread / 16u] = above + own; }
    workgroupBarrier();
    #for i in range(1, 16)
    if thread / 16u < {{ i }}u { above += sixteens[{{ i }}]; }
    #endfor
    if above < found.y && (above + own >= found.y || thread == 0u) {
      agreed = vec2u(found.x | (thread << shift), found.y - above);
    }
    found = workgroupUniformLoad(&agreed);
  }
  return found.x;
}

fn mass_from(row: u32, floor_key: u32, highest: f32, temperature: f32, thread: u32) -> f32 {
  let live = find_live(row, floor_key, thread);
  var mass = 0.0;
  #call each_live_quad("floor_key")
    mass += total(mass_of(values, highest, temperature));
  #endcall
  return workgroup_sum(mass, thread);
}

fn best_from(row: u32, floor_key: u32, pick: Pick, thread: u32) -> u32 {
  let live = find_live(row, floor_key, thread);
  var chunk = EMPTY;
  #call each_live_quad("floor_key")
    let summary = summarise(values, values, quad, pick, step_rows[row].position);
    if summary.best_score > chunk.best_score { chunk.best_score = summary.best_score; chunk.best = summary.best; }
  #endcall
  return join_all(chunk, 1.0, thread).best;
}

fn draw(row: u32, pick: Pick, whole: Chunk, thread: u32) -> u32 {
  var floor_key = key_of(LOWEST) + 1u;
  var mass = whole.mass;
  if pick.top_k > 0u {
    // First among the chunks' highest logits, which bounds the floor and leaves about k chunks to read.
    var live = 0u;
    for (var stage = 0; stage < 2; stage++) {
      floor_key = max(floor_key, kth_largest(row, pick.top_k, floor_key, live, thread));
      if stage == 0 { live = find_live(row, floor_key, thread); }
    }
    if pick.top_p < 1.0 { mass = mass_from(row, floor_key, whole.highest, pick.temperature, thread); }
  }
  if pick.min_p > 0.0 {
    floor_key = max(floor_key, key_of(min(whole.highest + pick.temperature * log(pick.min_p), whole.highest)));
  }
  var token = whole.best;
  // A pass about halves the tokens that are left. The bound is so that no rounding can hang the GPU.
  for (var tries = 0; tries < 256; tries++) {
    let key = key_of(adjusted_quad(row, token / 4u)[token % 4u]);
    if key >= key_of(whole.highest) { break; }
    if key >= floor_key {
      if pick.top_p >= 1.0 { break; }
      floor_key = key + 1u;
      let above = mass_from(row, floor_key, whole.highest, pick.temperature, thread);
      if agree(u32(above < pick.top_p * mass), thread) == 1u { break; }
    }
    token = best_from(row, floor_key, pick, thread);
  }
  return token;
}
#endif

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
  let row = group.x;
  let pick = picks[row];
  var own = EMPTY;
  #for first in range(0, ceil_div(vocabulary, chunk_size), threads)
  if thread + {{ first }}u < CHUNKS { own = join(own, chunks[row * CHUNKS + thread + {{ first }}u], pick.temperature); }
  #endfor
  let whole = join_all(own, pick.temperature, thread);

  var token = i32(whole.best);
  if whole.not_finite > 0.0 {
    token = {{ NOT_FINITE }};
  } else if pick.forced >= 0 {
    token = pick.forced;
  } else if whole.highest == LOWEST {
    token = {{ NONE_ALLOWED }};
  #if filters
  } else if pick.temperature > 0.0 {
    token = i32(draw(row, pick, whole, thread));
  #endif
  }

  if thread > 0u { return; }
  let valid = u32(max(token, 0));
  let logit = logits_quad(row, valid / 4u)[valid % 4u];
  results[row] = Picked(token, select(0.0, logit - whole.raw_highest - log(whole.raw_mass), token >= 0));
  if step_rows[row].rows_left_in_span == 0u {
    history[step_rows[row].slot * {{ history_stride }}u + step_rows[row].position + 1u] = i32(valid);
  }
}
