// Kernel calls on NumPy arrays, run at once or recorded for replay. _native.pyi describes them.
#pragma once

#include "operands.h"

namespace gpugraph {

// Whether the build and the processor have AVX-512 BF16.
bool has_bfloat16();

class Queue {
 public:
  using Object = nb::handle;

  Queue(const Kernels& kernels, bool records) : kernels(kernels), records(records) {}

  void copy(Object x, Object out);
  void gather(Object x, Object index, const std::string& what, Object out);
  void gather_joined(nb::tuple tables, Object index, const std::string& what, Object out);
  void scatter_add(Object updates, Object index, const std::string& what, Object out);
  void merge_rows(Object ids, Object rows, Int length, Object distinct, Object sums);
  void put_rows(Object ids, Object rows, Object table);
  void uniform(std::uint64_t seed, std::uint64_t stream, Object out);
  void draw(Object key, Object out);
  void sum(Object x, double divisor, Object out);
  void extreme(Object x, bool largest, Object out);
  nb::object fused(const Program& program, nb::tuple operands, Object out);
  nb::object update(const Program& program, nb::list jobs, nb::tuple literals, nb::tuple results,
                    Object outs);
  void side_by_side(nb::tuple queues);

  // queue_windows.cpp
  void pack(Object weights, Object packed);
  void conv(Object x, Object packed, Object window, Object epilogue, Object out);
  void conv_dots(Object x, Object weights, Object window, Object epilogue, Object out);
  void conv_pairs(Object x, Object packed, Object window, Object epilogue, Object out);
  void winograd_pack(Object weights, Int tile, Object packed);
  void winograd(Object x, Object packed, Int tile, Object weights, Object window, Object epilogue,
                Object out);
  void depthwise(Object x, Object weights, Object window, Object epilogue, Object out);
  void depthwise_grad(Object x, Object dy, Object window, Object out);
  void weight_grad(Object x, Object dy, Object window, Int groups, Int tile, Object out);
  void pool(Object x, Object window, Pooling how, Object out);
  void pool_grad(Object x, Object dy, Object window, Pooling how, Object out);

  // queue_matmul.cpp
  nb::object matmul(Object a, Object b, Object packed, Object epilogue, Object out);

  // queue_selection.cpp
  void argmax(Object x, bool smallest, Object out);
  void region_argmax(Object pixels, Object windows, Int width, Object out);
  void pool_pick(Object x, Object values, Object window, Object out);
  void largest(Object x, Int count, Object out);
  void running(Object x, bool least, Object out);
  void region_product(nb::tuple factors, Object spans, int wanted);

  // queue_trellis.cpp
  void path_sums(Object scores, Object moves, Object lengths, Object totals, Object alphas);
  void path_sums_grad(Object scores, Object moves, Object lengths, Object alphas, Object dy,
                      Object dscores, Object dmoves);
  void best_path(Object scores, Object moves, Object lengths, Object out);
  void edit_distance(Object hyps, Object refs, Object hyps_lengths, Object refs_lengths,
                     Object out);

  // queue_norms.cpp
  void batch_norm(Object x, Object norm, Object residual, Int inner, Object out);
  void batch_norm_training(Object x, Object norm, Object residual, Int inner, double momentum,
                           Object out, nb::tuple statistics);
  void batch_norm_grad(Object x, Object dy, Object norm, Int inner, bool of_batch, Object dx,
                       Object dscale, Object dbias);
  void softmax(Object x, Object dy, Int length, double floor, bool logarithm, Object out);
  void layer_norm(Object x, Object scale, Object bias, Int length, double epsilon, Object out);
  void layer_norm_grad(Object x, Object dy, Object scale, Int length, double epsilon, Object dx,
                       Object dscale, Object dbias);
  void cross_entropy(Object x, Object label, Object dy, Int length, std::int64_t ignore_index,
                     const std::string& what, Object statistics, Object out);

  void replay() const;
  size_t size() const { return tasks_.size(); }

  const Kernels& kernels;
  const bool records;

 private:
  // A recorded task keeps alive the objects whose memory it uses.
  void submit(Task task, std::initializer_list<Object> used);

  // A new C-ordered array, which the queue fills from `x`, a view of `owner`.
  nb::object copied(const Strided& x, Object owner);

  std::vector<Task> tasks_;
  std::vector<nb::object> kept_;
};

void bind_norms(nb::class_<Queue>& queue);

}  // namespace gpugraph
