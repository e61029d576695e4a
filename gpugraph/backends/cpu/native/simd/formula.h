// The interpreter of elementwise formulas. Each step is one vector loop over a block.
#pragma once

#include "functions.h"
#include "numbers.h"

namespace gpugraph {
namespace {

template <class... Vecs>
constexpr int arity_of(Vec (*)(Vecs...)) {
  return sizeof...(Vecs);
}

template <auto function>
INLINE Vec call(const float* a, const float* b, const float* c, const float* d, Int i, Int count) {
  constexpr int arity = arity_of(function);
  if constexpr (arity == 1) {
    return function(load(a + i, count));
  } else if constexpr (arity == 2) {
    return function(load(a + i, count), load(b + i, count));
  } else if constexpr (arity == 3) {
    return function(load(a + i, count), load(b + i, count), load(c + i, count));
  } else {
    return function(load(a + i, count), load(b + i, count), load(c + i, count), load(d + i, count));
  }
}

template <auto function>
void apply(const float* const* args, float* y, Int count) {
  const float *a = args[0], *b = args[1], *c = args[2], *d = args[3];
  Int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(y + i, call<function>(a, b, c, d, i, kLanes));
  if (i < count) store(y + i, call<function>(a, b, c, d, i, count - i), count - i);
}

constexpr void (*kLoops[])(const float* const*, float*, Int) = {
#define X(name) apply<math::name>,
    GPUGRAPH_FUNCTIONS(X)
#undef X
};

// The bits of one element, all along a vector.
template <Int Words>
INLINE Vec repeated(const char* element) {
  typedef std::uint64_t Pairs __attribute__((vector_size(4 * kLanes)));
  std::uint32_t word;
  std::uint64_t pair;
  if constexpr (Words == 1) {
    __builtin_memcpy(&word, element, 4);
    return Vec(Bits{} + word);
  } else {
    __builtin_memcpy(&pair, element, 8);
    return Vec(Pairs{} + pair);
  }
}

void repeat(const char* element, Int size, Int count, char* to) {
  const Vec value = size == 4 ? repeated<1>(element) : repeated<2>(element);
  const Int bytes = size * count, whole = bytes - bytes % Int(sizeof value);
  for (Int at = 0; at < whole; at += sizeof value) __builtin_memcpy(to + at, &value, sizeof value);
  __builtin_memcpy(to + whole, &value, bytes - whole);
}

// Copies a block of an operand whose elements take this many floats.
template <Int Words>
void gather_numbers(const char* from, Int row_stride, Int stride, Int rows, Int columns,
                    float* __restrict to) {
  const Int length = columns * Words;
  if (length <= 4 && (stride == 0 || stride == 4 * Words)) {
    // Whole vectors would each be stored across two cache lines.
    for (Int r = 0; r < rows; ++r) {
      const char* row = from + r * row_stride;
      const Vec value =
          stride ? load(reinterpret_cast<const float*>(row), length) : repeated<Words>(row);
      __builtin_memcpy(to + r * length, &value, 16);
    }
    return;
  }
  for (Int r = 0; r < rows; ++r, to += length) {
    const char* row = from + r * row_stride;
    if (stride == 0) {
      const Vec value = repeated<Words>(row);
      for (Int j = 0; j < length; j += kLanes) store(to + j, value);
    } else if (stride == 4 * Words) {
      const float* floats = reinterpret_cast<const float*>(row);
      for (Int j = 0; j < length; j += kLanes) store(to + j, load(floats + j, length - j));
    } else {
      for (Int j = 0; j < columns; ++j)
        __builtin_memcpy(to + j * Words, row + j * stride, 4 * Words);
    }
  }
}

void gather_truths(const char* from, Int row_stride, Int stride, Int rows, Int columns,
                   float* __restrict to) {
  for (Int r = 0; r < rows; ++r, to += columns) {
    const char* row = from + r * row_stride;
    if (stride == 1) {
      for (Int j = 0; j < columns; ++j) to[j] = row[j] != 0;
    } else if (stride == 0) {
      const Vec value = splat(*row != 0);
      for (Int j = 0; j < columns; j += kLanes) store(to + j, value);
    } else {
      for (Int j = 0; j < columns; ++j) to[j] = row[j * stride] != 0;
    }
  }
}

// Makes a block dense. May write up to a vector past the end.
INLINE void gather(Type type, const char* from, Int row_stride, Int stride, Int rows, Int columns,
                   float* to) {
  if (row_stride == stride * columns) columns *= rows, rows = 1;
  (type == Type::boolean ? gather_truths
   : size_of(type) == 8  ? gather_numbers<2>
                         : gather_numbers<1>)(from, row_stride, stride, rows, columns, to);
}

INLINE bool apply(const Step& step, const float* const* args, float* y, Int count) {
  if (step.type == Type::float32 && step.function < Function::to_int32) {
    kLoops[int(step.function)](args, y, count);
    return true;
  }
  return (step.type == Type::int32     ? apply_to_numbers<std::int32_t>
          : step.type == Type::int64   ? apply_to_numbers<std::int64_t>
          : step.type == Type::float64 ? apply_to_numbers<double>
                                       : convert<float>)(step.function, args, y, count);
}

// The scratch memory holds a padded block for every value.
bool evaluate(const Formula& formula, Int first_block, Int end_block, Worker& worker) {
  const int arity = formula.arity, row_axis = formula.rank - 2, column_axis = formula.rank - 1;
  const Int height = formula.shape[row_axis], width = formula.shape[column_axis];
  const Int elements = formula.block_rows * formula.block_columns;
  const Int capacity = round_up(elements * formula.words, kLine) + kLine;
  auto buffer = [&](int value) { return worker.scratch + value * capacity; };

  // A broadcast operand is gathered again only when the block needs another part of it.
  const float* sources[kMaxOperands];
  const char* gathered_from[kMaxOperands];
  Int gathered_rows = 0, gathered_columns = 0;
  for (int i = 0; i < arity; ++i) {
    sources[i] = buffer(i);
    const Operand& operand = formula.operands[i];
    if (!operand.data && worker.memo < 0) {
      gather(operand.type, operand.scalar, 0, 0, 1, elements, buffer(i));
    }
  }
  worker.memo = 0;

  Int steps[kMaxRank], index[kMaxRank];
  for (int axis = column_axis; axis >= 0; --axis) {
    steps[axis] = axis == column_axis ? formula.block_columns
                  : axis == row_axis  ? formula.block_rows
                                      : 1;
    index[axis] = 0;
  }
  for (Int axis = column_axis, rest = first_block; rest; --axis) {
    const Int blocks = ceil_div(formula.shape[axis], steps[axis]);
    index[axis] = rest % blocks * steps[axis];
    rest /= blocks;
  }
  auto address = [&](const Operand& operand) {
    Int offset = 0;
    for (int axis = 0; axis < formula.rank; ++axis) offset += index[axis] * operand.strides[axis];
    return operand.data + offset;
  };

  for (Int block = first_block; block < end_block; ++block) {
    const Int rows = smaller(formula.block_rows, height - index[row_axis]);
    const Int columns = smaller(formula.block_columns, width - index[column_axis]);
    const Int count = rows * columns;
    if (rows != gathered_rows || columns != gathered_columns) {
      for (int i = 0; i < arity; ++i) gathered_from[i] = nullptr;
      gathered_rows = rows, gathered_columns = columns;
    }
    for (int i = 0; i < arity; ++i) {
      const Operand& operand = formula.operands[i];
      if (!operand.data) continue;
      const char* from = address(operand);
      const Int row_stride = operand.strides[row_axis], stride = operand.strides[column_axis];
      const bool dense =
          stride == size_of(operand.type) && (rows == 1 || row_stride == stride * columns);
      if (dense && operand.type != Type::boolean) {
        sources[i] = reinterpret_cast<const float*>(from);
      } else if (from != gathered_from[i]) {
        gather(operand.type, from, row_stride, stride, rows, columns, buffer(i));
        sources[i] = buffer(i);
        gathered_from[i] = from;
      }
    }

    char* result = address(formula.result);
    const int last = formula.step_count - 1;
    for (int s = 0; s <= last; ++s) {
      const Step& step = formula.steps[s];
      const float* args[4];
      UNROLL for (int a = 0; a < 4; ++a) {
        args[a] = step.args[a] < arity ? sources[step.args[a]] : buffer(step.args[a]);
      }
      const bool direct = s == last && formula.result.type != Type::boolean;
      float* y = direct ? reinterpret_cast<float*>(result) : buffer(arity + s);
      if (!apply(step, args, y, count)) return false;
    }
    for (int k = 0; k < formula.kept_count; ++k) {
      __builtin_memcpy(formula.kept[k] + (result - formula.result.data),
                       buffer(arity + formula.kept_steps[k]), count * sizeof(float));
    }
    if (formula.result.type == Type::boolean) {
      const float* __restrict truths = buffer(arity + last);
      for (Int i = 0; i < count; ++i) result[i] = truths[i] != 0;
    }

    for (int axis = column_axis; axis >= 0; --axis) {
      if ((index[axis] += steps[axis]) < formula.shape[axis]) break;
      index[axis] = 0;
    }
  }
  return true;
}

}  // namespace
}  // namespace gpugraph
