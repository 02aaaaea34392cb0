// The inner loops of ApplyCamePart4: a tile of the parameter takes its step, from the tables.
#pragma once

#include "kernels/narrow_rows.h"
#include "kernels/part4_formula.h"
#include "kernels/row_order.h"
#include "kernels/stored_momentum.h"
#include "part4.h"

namespace basalt::BASALT_ISA {

// P and M are the element types of the parameter and of the momentum.
template <bool kStochastic, class P, class M>
class TileSweep {
 public:
  TileSweep(const Part4& call, const Part4Formula& formula, const Part4Tables& tables)
      : formula_(formula),
        tables_(tables),
        cols_(call.cols),
        in_(static_cast<const P*>(call.param_in.at)),
        m_(static_cast<const M*>(call.m.at)),
        m_scales_(call.m_scales),
        out_(static_cast<P*>(call.param_out.at)),
        ahead_(call.ahead) {}

  void run(Range rows, Range cols, bool any_negative) const {
    if (any_negative) {
      // Rows side by side share a column table, so rows of both signs go one by one.
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const bool negative = tables_.row_sign[i] < 0;
        sweep_strips(Strips<1>{i, 0, 1}, cols,
                     negative ? tables_.negated_col_step : tables_.col_step);
      }
      return;
    }
    if (cols_ == kAdapterRank) return sweep_adapter(rows);
    if (cols_ < kNarrowCols) return sweep_narrow(rows);
    // Two rows of two arrays make four streams.
    for_strips<2>(rows, rows.size(),
                  [&](auto strips) { sweep_strips(strips, cols, tables_.col_step); });
  }

 private:
  template <class Lanes>
  BASALT_INLINE Floats param_out(int64_t at, Floats m_scale, Floats step, Lanes lanes) const {
    ahead_.fetch(at);
    return formula_.param_out(load_stream(in_ + at, lanes), load_momentum(m_ + at, m_scale, lanes),
                              step);
  }

  template <class Lanes>
  BASALT_INLINE void store_param(int64_t at, Floats x, Floats row_bits, Floats col_bits,
                                 Lanes lanes) const {
    if constexpr (kStochastic) {
      store_randomly(out_ + at, x, cross(to_bits(row_bits), to_bits(col_bits)), lanes);
    } else {
      store(out_ + at, x, lanes);
    }
  }

  template <int kCount>
  void sweep_strips(Strips<kCount> strips, Range cols, const float* col_steps) const {
    const TileSweep self = *this;  // a copy, which the stores below cannot alias
    const Part4Tables& tables = self.tables_;
    const int64_t gap = strips.gap * cols_;
    for (int64_t i = strips.first; i < strips.first + strips.depth; ++i) {
      for_runs<M>(cols, [&](Range run) BASALT_LAMBDA {
        Floats row_step[kCount], row_bits[kCount], m_scale[kCount];
        for (int n = 0; n < kCount; ++n) {
          const int64_t row = i + n * strips.gap;
          const int64_t scale_at = scale_index(row, run.begin, self.cols_);
          row_step[n] = splat(tables.row_step[row]);
          row_bits[n] = from_bits(splat_word(read<uint32_t>(tables.row_noise + row)));
          m_scale[n] = splat(kHasScales<M> ? self.m_scales_[scale_at] : 1.0f);
        }
        for_vectors(run, [&](int64_t j, auto lanes) BASALT_LAMBDA {
          const int64_t at = i * self.cols_ + j;
          const Floats col_step = load(col_steps + j), col_bits = load(tables.col_noise + j);
          Floats next[kCount];
          for (int n = 0; n < kCount; ++n) {
            next[n] = self.param_out(at + n * gap, m_scale[n], row_step[n] * col_step, lanes);
          }
          for (int n = 0; n < kCount; ++n) {
            self.store_param(at + n * gap, next[n], row_bits[n], col_bits, lanes);
          }
        });
      });
    }
  }

  void sweep_adapter(Range rows) const {
    const TileSweep self = *this;
    const Part4Tables& tables = self.tables_;
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      const Floats row_step = splat(tables.row_step[i]);
      const Floats row_bits = from_bits(splat_word(read<uint32_t>(tables.row_noise + i)));
      const Floats m_scale = splat(kHasScales<M> ? self.m_scales_[i] : 1.0f);
      for (int j = 0; j < kAdapterRank; j += kLanes) {
        const int64_t at = i * kAdapterRank + j;
        const Floats step = row_step * load(tables.col_step + j);
        self.store_param(at, self.param_out(at, m_scale, step, Whole{}), row_bits,
                         load(tables.col_noise + j), Whole{});
      }
    }
  }

  void sweep_narrow(Range rows) const {
    const TileSweep self = *this;
    const int cols = int(cols_);
    const NarrowRows narrow(cols);
    const RepeatedCols col_steps(tables_.col_step, cols), col_bits(tables_.col_noise, cols);
    for_vectors(rows, [&](int64_t i, auto group) BASALT_LAMBDA {
      const Floats row_steps = load(self.tables_.row_step + i, group);
      const Floats row_bits = load(self.tables_.row_noise + i, group);
      const Floats m_scales = kHasScales<M> ? load(self.m_scales_ + i, group) : zeros();
      narrow.for_group(
          group.count, [&](int64_t offset, Words row, int col, auto lanes) BASALT_LAMBDA {
            const int64_t at = i * cols + offset;
            const Floats step = permute(row_steps, row) * col_steps.from(col);
            self.store_param(at, self.param_out(at, permute(m_scales, row), step, lanes),
                             permute(row_bits, row), col_bits.from(col), lanes);
          });
    });
  }

  Part4Formula formula_;
  Part4Tables tables_;
  int64_t cols_;
  const P* in_;
  const M* m_;
  const float* m_scales_;
  P* out_;
  Lookahead ahead_;
};

inline void sweep_tile(const Part4& call, const Part4Formula& formula, const Part4Tables& tables,
                       Range rows, Range cols, bool any_negative) {
  const auto sweep = [&](auto* p, auto* m) {
    using P = std::remove_pointer_t<decltype(p)>;
    using M = std::remove_pointer_t<decltype(m)>;
    if constexpr (sizeof(P) == 2 && !std::is_same_v<M, Half>) {
      if (call.stochastic) {
        return TileSweep<true, P, M>(call, formula, tables).run(rows, cols, any_negative);
      }
    }
    TileSweep<false, P, M>(call, formula, tables).run(rows, cols, any_negative);
  };
  with_type(call.param_in.dtype, [&](auto* p) {
    if (call.m.dtype == DType::kInt8) return sweep(p, static_cast<int8_t*>(nullptr));
    with_type(call.m.dtype, [&](auto* m) { sweep(p, m); });
  });
}

}  // namespace basalt::BASALT_ISA
