// ApplyCamePart4 on one matrix: first a table entry for each row and column, then one sweep.
#pragma once

#include "kernels/part4_tiles.h"

namespace basalt::BASALT_ISA {

// The order of basalt_sim's sum_in_lanes. Each thread adds up some of the lanes; when this returns,
// all of them are done with the values.
template <class T>
float sum_in_lanes(const T* values, int64_t count, float* shared_lanes, Team team) {
  float lanes[kSumLanes] = {};
  const Range mine = team.share(kSumLanes, kLineFloats);
  for (int64_t start = 0; start + mine.begin < count; start += kSumLanes) {
    for_vectors({mine.begin, smaller(mine.end, count - start)},
                [&](int64_t lane, auto width) BASALT_LAMBDA {
                  store(lanes + lane, load(lanes + lane) + load(values + start + lane, width));
                });
  }
  for (int64_t lane = mine.begin; lane < mine.end; ++lane) shared_lanes[lane] = lanes[lane];
  team.barrier();
  __builtin_memcpy(lanes, shared_lanes, sizeof lanes);
  for (int half = kSumLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

// Stores a factor and returns it as stored, since the update is defined on the rounded value.
template <class T, class Lanes>
BASALT_INLINE Floats store_factor(T* p, Floats factor, Lanes lanes) {
  T rounded[kLanes];
  store(rounded, factor);
  store(p, factor, lanes);
  return load(rounded);
}

// Returns whether any of the rows has a negative q.
template <class T>
bool fill_rows(const Part4& call, const Part4Formula formula, const Part4Tables tables,
               Floats denom, const T* r_in, T* r_out, Range rows) {
  const float* sum_u_r = call.sum_u_r;
  Words negative = splat_word(0);
  for_vectors(rows, [&](int64_t i, auto lanes) BASALT_LAMBDA {
    const Floats r = formula.r_out(load(r_in + i, lanes), load(sum_u_r + i, lanes));
    const Floats q = store_factor(r_out + i, r, lanes) / denom;
    negative = negative | less(q, zeros());
    store(tables.row_step + i, formula.row_step(formula.sign(q) * q));
  });
  return max_lane(negative) != 0;
}

template <class T>
void fill_cols(const Part4& call, const Part4Formula formula, float* col_step, const T* c_in,
               T* c_out, Range cols) {
  const float* sum_u_c = call.sum_u_c;
  for_vectors(cols, [&](int64_t j, auto lanes) BASALT_LAMBDA {
    const Floats c = formula.c_out(load(c_in + j, lanes), load(sum_u_c + j, lanes));
    store(col_step + j, formula.col_step(store_factor(c_out + j, c, lanes)));
  });
}

inline void fill_noise(float* table, uint64_t key, Range range) {
  for (int64_t at = range.begin; at < range.end; at += kLanes) {
    store(table + at, from_bits(noise(key, at)));
  }
}

inline void run_part4(const Part4& call, float* scratch, Team team) {
  const Part4Formula formula(call.weight_decay, call.lr, call.beta3, call.global_rows,
                             call.global_cols);
  const Part4Tables tables = Part4Tables::in(scratch, call.rows, call.cols);
  const Range my_rows = team.share(call.rows, kLineFloats),
              my_cols = team.share(call.cols, kLineFloats);

  float sum_r = call.sum_r;
  if (!call.has_sum_r) {
    with_type(call.r_in.dtype, [&](auto* t) {
      sum_r = sum_in_lanes(as(t, call.r_in.at), call.rows, tables.sum_lanes, team);
    });
  }
  const Floats denom = formula.denom(splat(sum_r), splat(call.sum_u_rc));
  bool negative = false;
  with_type(call.r_in.dtype, [&](auto* t) {
    negative =
        fill_rows(call, formula, tables, denom, as(t, call.r_in.at), as(t, call.r_out.at), my_rows);
    fill_cols(call, formula, tables.col_step, as(t, call.c_in.at), as(t, call.c_out.at), my_cols);
  });
  if (call.stochastic) {
    fill_noise(tables.row_noise, subkey(call.noise_key, 0), my_rows);
    fill_noise(tables.col_noise, subkey(call.noise_key, 1), my_cols);
  }

  // Training never has a negative q, so the tables for that are filled only on demand.
  const bool any_negative = team.any(negative);
  if (any_negative) {
    with_type(call.c_out.dtype, [&](auto* t) {
      for_vectors(my_rows, [&](int64_t i, auto lanes) {
        store(tables.row_sign + i, formula.sign(load(as(t, call.r_out.at) + i, lanes) / denom));
      });
      for_vectors(my_cols, [&](int64_t j, auto lanes) {
        const Floats c = load(as(t, call.c_out.at) + j, lanes);
        store(tables.negated_col_step + j, formula.col_step(splat(-1.0f) * c));
      });
    });
    team.barrier();
  }

  // A tile is narrow enough for its part of the column table to stay in the cache. An odd number of
  // rows in each of its halves keeps them in separate cache sets.
  constexpr int64_t kTileCols = 8192, kTileElements = 1 << 17;
  const int64_t width = smaller(larger(call.cols, 1), kTileCols);
  const int64_t elements = smaller(kTileElements, call.rows * call.cols / team.size);
  const int64_t height = 2 * (elements / 2 / width | 1), tiles_down = ceil_div(call.rows, height);
  team.for_each(tiles_down * ceil_div(call.cols, width), /*backwards=*/false, [&](int64_t tile) {
    sweep_tile(call, formula, tables, piece(tile % tiles_down, height, call.rows),
               piece(tile / tiles_down, width, call.cols), any_negative);
  });
}

}  // namespace basalt::BASALT_ISA
