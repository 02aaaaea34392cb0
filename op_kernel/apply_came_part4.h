// The sweep over one core's rectangle of the parameter.
#ifndef APPLY_CAME_PART4_H
#define APPLY_CAME_PART4_H

#include "apply_came_part4_factors.h"

namespace came {

// P, M and F are the dtypes of the parameter, of the momentum, and of the factors r and c.
template <typename P, typename M, typename F>
class ApplyCamePart4Kernel {
 public:
  __aicore__ inline void Init(TPipe& pipe, const Addresses& at,
                              const ApplyCamePart4TilingData& tiling) {
    tiling_ = &tiling;
    paramIn_ = Global<P>(at.paramIn);
    m_ = Global<M>(at.m);
    paramOut_ = Global<P>(at.paramOut);

    // BufferBytes in the host's tiling adds up the same sizes.
    const uint32_t elements = tiling.tileRows * tiling.tileCols;
    pipe.InitBuffer(paramQueue_, 2, elements * sizeof(P));
    pipe.InitBuffer(mQueue_, 2, elements * sizeof(M));
    pipe.InitBuffer(outQueue_, 2, elements * sizeof(P));
    pipe.InitBuffer(work_, (IS_FLOAT<P> ? 1 : 2) * elements * sizeof(float));
    factors_.Init(pipe, at, tiling);
  }

  __aicore__ inline void Process() {
    const ApplyCamePart4TilingData& t = *tiling_;
    const int64_t core = GetBlockIdx();
    const int64_t rowBegin = core / t.colParts * t.coreRows;
    const int64_t colBegin = core % t.colParts * t.coreCols;
    const int64_t rowEnd = rowBegin + t.coreRows < t.rows ? rowBegin + t.coreRows : t.rows;
    const int64_t colEnd = colBegin + t.coreCols < t.cols ? colBegin + t.coreCols : t.cols;

    for (int64_t col = colBegin; col < colEnd; col += t.tileCols) {
      const int32_t cols = StepLength(col, colEnd, t.tileCols);
      for (int64_t row = rowBegin; row < rowEnd; row += t.batch) {
        const Strip strip{row * t.cols + col, StepLength(row, rowEnd, t.batch), cols};
        CopyIn(TileOf(strip, 0));
        // Of all cores that compute a factor, the one at the edge of the matrix stores it.
        if (row == rowBegin) {
          factors_.PrepareCols(col, cols, row == 0);
        }
        factors_.PrepareRows(row, strip.rows, col == 0);
        Sweep(strip);
      }
    }
  }

 private:
  // A rectangle of the matrix, at most tileCols wide.
  struct Strip {
    int64_t offset;  // of its first element
    int32_t rows;
    int32_t cols;
  };

  __aicore__ inline Strip TileOf(const Strip& strip, int32_t row) const {
    return Strip{strip.offset + row * tiling_->cols, StepLength(row, strip.rows, tiling_->tileRows),
                 strip.cols};
  }

  // The first tile is on its way already. Each later one loads while the one before is computed.
  __aicore__ inline void Sweep(const Strip& strip) {
    for (int32_t row = 0; row < strip.rows; row += tiling_->tileRows) {
      const Strip tile = TileOf(strip, row);
      if (row + tile.rows < strip.rows) {
        CopyIn(TileOf(strip, row + tile.rows));
      }
      Compute(tile, row);
      CopyOut(tile);
    }
  }

  // Strides are gaps between rows: bytes in global memory, whole blocks in the buffer.
  template <typename T, bool LOAD>
  __aicore__ inline DataCopyExtParams CopyParams(const Strip& tile) const {
    // The strides have another type on each chip.
    using Stride = decltype(DataCopyExtParams::srcStride);
    const auto globalGap = static_cast<Stride>((tiling_->cols - tile.cols) * sizeof(T));
    const auto localGap =
        static_cast<Stride>((tiling_->tileCols - tile.cols) * sizeof(T) / BLOCK_BYTES);
    return DataCopyExtParams{static_cast<uint16_t>(tile.rows),
                             static_cast<uint32_t>(tile.cols * sizeof(T)),
                             LOAD ? globalGap : localGap, LOAD ? localGap : globalGap, 0};
  }

  __aicore__ inline void CopyIn(const Strip& tile) {
    Fetch(mQueue_, m_[tile.offset], CopyParams<M, true>(tile));
    Fetch(paramQueue_, paramIn_[tile.offset], CopyParams<P, true>(tile));
  }

  // out = decay * param - m * (rowScale * colScale). The calls run across the padding between rows,
  // which holds arbitrary values that CopyOut leaves behind.
  __aicore__ inline void Compute(const Strip& tile, int32_t firstRow) {
    const int32_t pitch = tiling_->tileCols;
    const int32_t count = (tile.rows - 1) * pitch + tile.cols;
    const LocalTensor<float> step = work_.Get<float>();
    const LocalTensor<float> wide = step[IS_FLOAT<P> ? 0 : tiling_->tileRows * pitch];
    factors_.OuterProduct(step, pitch, firstRow, tile.rows, tile.cols);

    LocalTensor<M> m = mQueue_.DeQue<M>();
    LocalTensor<P> param = paramQueue_.DeQue<P>();
    LocalTensor<P> out = outQueue_.AllocTensor<P>();
    const LocalTensor<float> result = Staging(wide, out);
    UpdateParameter(result, param, m, step, factors_.Decay(), count);
    mQueue_.FreeTensor(m);
    paramQueue_.FreeTensor(param);
    Narrow(out, result, count);
    outQueue_.EnQue(out);
  }

  // A tile is stored only after it was loaded, so param_out may be param_in.
  __aicore__ inline void CopyOut(const Strip& tile) {
    LocalTensor<P> out = outQueue_.DeQue<P>();
    DataCopyPad(paramOut_[tile.offset], out, CopyParams<P, false>(tile));
    outQueue_.FreeTensor(out);
  }

  const ApplyCamePart4TilingData* tiling_;
  GlobalTensor<P> paramIn_;
  GlobalTensor<M> m_;
  GlobalTensor<P> paramOut_;
  TQue<TPosition::VECIN, 2> paramQueue_;
  TQue<TPosition::VECIN, 2> mQueue_;
  TQue<TPosition::VECOUT, 1> outQueue_;
  TBuf<TPosition::VECCALC> work_;  // The step, and for a 16-bit parameter room to widen a tile.
  Factors<F> factors_;
};

}  // namespace came

#endif  // APPLY_CAME_PART4_H
