// A batch of matrices that are too large for one lane each, and too small to pay for a large
// matrix's tables. Each is swept along its rows, with what it keeps for its columns in registers.
// The factors of a whole chunk of them are then updated in flat loops.
#pragma once

#include "kernels/chunks.h"
#include "kernels/row_sums.h"

namespace basalt::BASALT_ISA {

template <class Octets>
class SmallMatrices {
 public:
  explicit SmallMatrices(const Job& job)
      : job_(job),
        rows_(int(job.rows)),
        cols_(int(job.cols)),
        octets_(cols_),
        moments_(second_moment, job, job.sq_row, job.sq_col),
        instabilities_(instability, job, job.res_row, job.res_col) {}

  // The terms are (g / R) * (g * mean(R) / C), which need no root.
  float squared_norm(int64_t first, int count, const float* g) const {
    Sides sides;
    sum_gradient(first, count, g, sides);
    // The second term turns a moment that overflowed into NaN, so that the step sees it.
    blend</*kStores=*/false>(moments_, first, count, sides,
                             [](Floats x) BASALT_LAMBDA { return splat(1.0f) / x + x * zeros(); });
    const Octets octets = octets_;
    Octet norm{};
    for (int matrix = 0; matrix < count; ++matrix) {
      Octet cols[kMostOctets];
      load_cols(sides, matrix, sides.means[matrix], cols);
      for_rows(matrix, [&](int row, int at) BASALT_LAMBDA {
        const Octet inverse = splat_octet(sides.rows[row]);
        norm = norm + octets.sum([&](int n, int col, bool) BASALT_LAMBDA {
          const Octet x = read<Octet>(g + at + col);
          return (x * inverse) * (x * cols[n]);
        });
      });
    }
    return total<float>(norm);
  }

  void advance(int64_t first, int count, Floats clip, const float* g, float* m, float* step) const {
    Sides sides;
    const auto to_scale = [](Floats x) BASALT_LAMBDA { return inverse_sqrt(x); };
    sum_gradient(first, count, g, sides);
    blend</*kStores=*/true>(moments_, first, count, sides, to_scale);
    update_momentum(first, count, first_lane(clip), g, m, sides);
    blend</*kStores=*/true>(instabilities_, first, count, sides, to_scale);

    const Octets octets = octets_;
    for (int matrix = 0; matrix < count; ++matrix) {
      Octet cols[kMostOctets];
      load_cols(sides, matrix, __builtin_sqrtf(sides.means[matrix]) * float(job_.options.lr), cols);
      for_rows(matrix, [&](int row, int at) BASALT_LAMBDA {
        const Octet scale = splat_octet(sides.rows[row]);
        octets.for_each([&](int n, int col)
                            BASALT_LAMBDA { write(step + at + col, scale * cols[n]); });
      });
    }
  }

 private:
  static constexpr int kMostOctets = Octets::kKnown ? Octets::kKnown : kMaxChunkCols / kOctet;
  static constexpr int kMostRows = kMaxSmallSize / kOctet;

  // For each row and column of a chunk: first its sum of squares, and then its scale.
  struct Sides {
    Octet row_octets[kMostRows];
    alignas(kLineBytes) float rows[kMostRows + kLanes * kOctet], cols[kMaxSmallSize / 2 + kLanes];
    float means[kMostRows];  // of each matrix's row factors
  };

  // The second moments, or the instability.
  struct Factors {
    Factors(MeanSquare (*make)(const Options&, int64_t), const Job& job, float* of_rows,
            float* of_cols)
        : row_mean(make(job.options, job.cols)),
          col_mean(make(job.options, job.rows)),
          rows(of_rows),
          cols(of_cols) {}

    MeanSquare row_mean, col_mean;
    float *rows, *cols;
  };

  // Calls body(row, its first element) for each row of a matrix. Both count from the chunk's start.
  template <class Body>
  BASALT_INLINE void for_rows(int matrix, Body body) const {
    const int cols = cols_, end = (matrix + 1) * rows_;
    for (int row = matrix * rows_; row < end; ++row) body(row, row * cols);
  }

  BASALT_INLINE void load_cols(const Sides& sides, int matrix, float factor, Octet* cols) const {
    octets_.for_each([&](int n, int col) BASALT_LAMBDA {
      cols[n] = read<Octet>(sides.cols + matrix * cols_ + col) * splat_octet(factor);
    });
  }

  // Calls body(row, its first element, add_row) for each row of a matrix. The body passes add_row a
  // term as RowOctets::sum takes it, whose squares are summed by row and by column.
  template <class Body>
  BASALT_INLINE void sum_squares(int matrix, Sides& sides, Body body) const {
    const Octets octets = octets_;
    Octet sums[kMostOctets];
    octets.for_each([&](int n, int) BASALT_LAMBDA { sums[n] = Octet{}; });
    for_rows(matrix, [&](int row, int at) BASALT_LAMBDA {
      body(row, at, [&](auto value) BASALT_LAMBDA {
        sides.row_octets[row] = octets.sum([&](int n, int col, bool is_last) BASALT_LAMBDA {
          const Octet x = value(n, col, is_last), square = x * x;
          sums[n] = sums[n] + square;
          return square;
        });
      });
    });
    float* cols = sides.cols + matrix * cols_;
    octets.for_each([&](int n, int col) BASALT_LAMBDA { write(cols + col, sums[n]); });
  }

  void sum_gradient(int64_t first, int count, const float* g, Sides& sides) const {
    const Lookahead ahead = next_chunk(job_, job_.grad, first, job_.grad_channels_last);
    for (int matrix = 0; matrix < count; ++matrix) {
      sum_squares(matrix, sides, [&](int, int at, auto add_row) BASALT_LAMBDA {
        add_row([&](int, int col, bool) BASALT_LAMBDA {
          ahead.fetch(at + col);
          return read<Octet>(g + at + col);
        });
      });
    }
  }

  void update_momentum(int64_t first, int count, float clip, const float* g, float* m,
                       Sides& sides) const {
    const Momentum momentum(job_.options);
    const Lookahead exp_avg = next_chunk(job_, job_.exp_avg, first);
    const Lookahead param = next_chunk(job_, job_.param, first, job_.param_channels_last);
    const int last_col = cols_ - kOctet;
    for (int matrix = 0; matrix < count; ++matrix) {
      Octet cols[kMostOctets];
      load_cols(sides, matrix, __builtin_sqrtf(sides.means[matrix]) * clip, cols);
      sum_squares(matrix, sides, [&](int row, int at, auto add_row) BASALT_LAMBDA {
        const Octet scale = splat_octet(sides.rows[row]);
        // The last octet is stored last, since the one before must still read what they share.
        Octet tail{};
        add_row([&](int n, int col, bool is_last) BASALT_LAMBDA {
          exp_avg.fetch(at + col), param.fetch(at + col);
          const Octet update = read<Octet>(g + at + col) * scale * cols[n];
          const Octet next = momentum.of_octet(read<Octet>(m + at + col), update);
          is_last ? void(tail = next) : write(m + at + col, next);
          return update - next;
        });
        write(m + at + last_col, tail);
      });
    }
  }

  // Blends the sums of squares into the factors, and leaves to_scale(factor) in their place.
  template <bool kStores, class ToScale>
  void blend(const Factors& factors, int64_t first, int count, Sides& sides,
             ToScale to_scale) const {
    const auto side = [&](const MeanSquare mean, float* state, float* values, int size,
                          auto finish) BASALT_LAMBDA {
      for_vectors({0, size}, [&](int64_t at, auto lanes) BASALT_LAMBDA {
        const Floats factor = mean(load_stream(state + at, lanes), load(values + at, lanes));
        if (kStores) store(state + at, factor, lanes);
        store(values + at, finish(factor));
      });
    };
    const int rows = count * rows_;
    store_totals(sides.rows, rows,
                 [&](int64_t row) BASALT_LAMBDA { return sides.row_octets[row]; });
    side(factors.col_mean, factors.cols + first * cols_, sides.cols, count * cols_, to_scale);
    side(factors.row_mean, factors.rows + first * rows_, sides.rows, rows,
         [](Floats x) { return x; });
    sum_rows(sides.rows, count, rows_, sides.means);
    for (int matrix = 0; matrix < count; ++matrix) sides.means[matrix] /= float(rows_);
    for (int at = 0; at < rows; at += kLanes)
      store(sides.rows + at, to_scale(load(sides.rows + at)));
  }

  const Job& job_;
  const int rows_, cols_;
  const Octets octets_;
  const Factors moments_, instabilities_;
};

}  // namespace basalt::BASALT_ISA
