// Moves kLanes consecutive records of `width` floats between memory and `width` vectors, in which
// lane n belongs to record n. Nothing outside the records is touched.
#pragma once

#include "simd/vector.h"

namespace basalt::BASALT_ISA {

// Transposes the 4×4 block in each quad of four vectors.
BASALT_INLINE void transpose_quads(const Floats* in, Floats* out) {
  const Floats a = shuffle<0, 1, 0, 1>(in[0], in[1]), b = shuffle<2, 3, 2, 3>(in[0], in[1]);
  const Floats c = shuffle<0, 1, 0, 1>(in[2], in[3]), d = shuffle<2, 3, 2, 3>(in[2], in[3]);
  out[0] = shuffle<0, 2, 0, 2>(a, c);
  out[1] = shuffle<1, 3, 1, 3>(a, c);
  out[2] = shuffle<0, 2, 0, 2>(b, d);
  out[3] = shuffle<1, 3, 1, 3>(b, d);
}

BASALT_INLINE void gather(const float* p, int width, Floats* fields) {
#ifdef BASALT_AVX512
  if (width == 3) {
    const Floats records[3] = {load(p), load(p + kLanes), load(p + 2 * kLanes)};
    return split_triples(records, fields, 1);
  }
  if (width == 9) {  // a triple of triples
    Floats records[9], thirds[9];
    for (int n = 0; n < 9; ++n) records[n] = load(p + n * kLanes);
    for (int n = 0; n < 3; ++n) split_triples(records + 3 * n, thirds + n, 3);
    for (int n = 0; n < 3; ++n) split_triples(thirds + 3 * n, fields + n, 3);
    return;
  }
#endif
  const auto quads = [&](int at) BASALT_LAMBDA { return load_quads(p + at, 4 * width); };
  if (width == 1) {
    fields[0] = load(p);
  } else if (width == 2) {
    fields[0] = shuffle<0, 2, 0, 2>(quads(0), quads(4));
    fields[1] = shuffle<1, 3, 1, 3>(quads(0), quads(4));
  } else if (width == 3) {
    const Floats xyzx = quads(0), yzxy = quads(4), zxyz = quads(8);
    const Floats xyxy = shuffle<2, 3, 1, 2>(yzxy, zxyz), yzyz = shuffle<1, 2, 0, 1>(xyzx, yzxy);
    fields[0] = shuffle<0, 3, 0, 2>(xyzx, xyxy);
    fields[1] = shuffle<0, 2, 1, 3>(yzyz, xyxy);
    fields[2] = shuffle<1, 3, 0, 3>(yzyz, zxyz);
  } else {
    // Four fields at a time; the last four overlap those before them if they must.
    for (int next = 0; next < width; next += 4) {
      const int at = next + 4 <= width ? next : width - 4;
      const Floats records[4] = {quads(at), quads(at + width), quads(at + 2 * width),
                                 quads(at + 3 * width)};
      transpose_quads(records, fields + at);
    }
  }
}

BASALT_INLINE void scatter(float* p, int width, const Floats* fields) {
#ifdef BASALT_AVX512
  if (width == 3) {
    Floats records[3];
    join_triples(fields, 1, records);
    for (int n = 0; n < 3; ++n) store(p + n * kLanes, records[n]);
    return;
  }
  if (width == 9) {
    Floats thirds[9], records[9];
    for (int n = 0; n < 3; ++n) join_triples(fields + n, 3, thirds + 3 * n);
    for (int n = 0; n < 3; ++n) join_triples(thirds + n, 3, records + 3 * n);
    for (int n = 0; n < 9; ++n) store(p + n * kLanes, records[n]);
    return;
  }
#endif
  const auto quads = [&](int at, Floats x) BASALT_LAMBDA { store_quads(p + at, 4 * width, x); };
  if (width == 1) {
    store(p, fields[0]);
  } else if (width == 2) {
    const Floats first = shuffle<0, 1, 0, 1>(fields[0], fields[1]);
    const Floats second = shuffle<2, 3, 2, 3>(fields[0], fields[1]);
    quads(0, shuffle<0, 2, 1, 3>(first, first));
    quads(4, shuffle<0, 2, 1, 3>(second, second));
  } else if (width == 3) {
    const Floats xxyy = shuffle<0, 2, 0, 2>(fields[0], fields[1]);
    const Floats yyzz = shuffle<1, 3, 1, 3>(fields[1], fields[2]);
    const Floats zzxx = shuffle<0, 2, 1, 3>(fields[2], fields[0]);
    quads(0, shuffle<0, 2, 0, 2>(xxyy, zzxx));
    quads(4, shuffle<0, 2, 1, 3>(yyzz, xxyy));
    quads(8, shuffle<1, 3, 1, 3>(zzxx, yyzz));
  } else {
    // A vector that is stored every eight floats puts its lanes nine apart. That places the last
    // field, and the other fields overwrite the rest.
    const int transposed = width == 9 ? 8 : width;
    for (int n = 0; width == 9 && n < kLanes; ++n) store(p + 8 * (n + 1), fields[8]);
    for (int next = 0; next < transposed; next += 4) {
      const int at = next + 4 <= width ? next : width - 4;
      Floats records[4];
      transpose_quads(fields + at, records);
      for (int n = 0; n < 4; ++n) quads(at + n * width, records[n]);
    }
  }
}

}  // namespace basalt::BASALT_ISA
