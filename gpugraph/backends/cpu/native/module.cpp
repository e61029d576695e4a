// The Python module. Change kInterface, here and in extension.py, whenever _native.pyi changes.

#define GPUGRAPH_IMPORTS_NUMPY
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "memory.h"
#include "queue.h"
#include "threads.h"

namespace gpugraph {
namespace {

constexpr int kInterface = 10;

// The kernels that this processor can run, the widest first.
std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> found;
#ifdef GPUGRAPH_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef GPUGRAPH_EMULATE_AVX512
  const bool avx512 = avx2;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl");
#endif
  if (avx512) found.push_back(&avx512_kernels);
  if (avx2) found.push_back(&avx2_kernels);
#endif
  found.push_back(&baseline_kernels);
  return found;
}

std::vector<std::string> levels() {
  std::vector<std::string> names;
  for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
  return names;
}

const Kernels& kernels_named(const std::string& level) {
  for (const Kernels* kernels : usable_kernels()) {
    if (level == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + level + " kernels");
}

using NamedStep = std::tuple<std::string, Type, std::vector<int>>;
using Source = std::tuple<int, Type, bool>;

void make_program(Program* self, const std::vector<NamedStep>& named,
                  const std::vector<Source>& sources, Type result) {
  require(!named.empty() && !sources.empty() && sources.size() <= kMaxOperands,
          "steps, and not too many operands");
  Program program{{}, {}, result, 0, 1};
  for (const auto& [position, type, is_scalar] : sources) {
    require(position >= 0, "the positions of its operands");
    program.sources.push_back({position, type, is_scalar});
    program.given = std::max<size_t>(program.given, position + 1);
    if (size_of(type) == 8) program.words = 2;
  }
  for (const auto& [name, type, args] : named) {
    const int known = int(sources.size() + program.steps.size());
    require(args.size() <= 4 &&
                std::all_of(args.begin(), args.end(), [&](int a) { return a >= 0 && a < known; }),
            "steps that read earlier values");
    Step& step = program.steps.emplace_back(Step{function_named(name), type, {}});
    std::copy(args.begin(), args.end(), step.args);
    if (step.function == Function::to_int64 || step.function == Function::to_float64)
      program.words = 2;
  }
  new (self) Program(std::move(program));
}

nb::object empty(const std::vector<Int>& shape, nb::handle dtype, const std::vector<int>& order) {
  const int rank = int(shape.size());
  std::vector<int> axes(rank);
  for (int axis = 0; axis < rank; ++axis) axes[axis] = axis;
  if (!PyArray_DescrCheck(dtype.ptr()) ||
      !(order.empty() ||
        std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end()))) {
    throw std::invalid_argument("an array needs a dtype, and an order of its own axes");
  }
  auto* descr = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  std::vector<Int> strides(rank);
  std::size_t step = PyDataType_ELSIZE(descr);
  for (int i = rank - 1; i >= 0; --i) {
    const int axis = order.empty() ? i : order[i];
    strides[axis] = Int(step);
    step *= larger(shape[axis], 1);
  }
  return new_array(descr, rank, shape.data(), strides.data());
}

bool takes_all(nb::args arrays) {
  for (nb::handle object : arrays) {
    if (!takes(object)) return false;
  }
  return true;
}

bool are_dense(nb::args arrays) {
  for (nb::handle object : arrays) {
    PyArrayObject* array = array_of(object.ptr(), NPY_FLOAT);
    if (!array || !PyArray_IS_C_CONTIGUOUS(array)) return false;
  }
  return true;
}

}  // namespace
}  // namespace gpugraph

NB_MODULE(_native, m) {
  using namespace gpugraph;
  if (_import_array() < 0) throw nb::python_error();
  // Backends and their queues live until the process ends.
  nb::set_leak_warnings(false);

  m.attr("INTERFACE") = kInterface;
  m.attr("MAX_RANK") = kMaxRank;
  m.attr("MAX_OPERANDS") = kMaxOperands;
  m.attr("MAX_DEPTH") = kMaxDepth;
#define X(name) #name,
  m.attr("FUNCTIONS") = std::vector<std::string>{GPUGRAPH_FUNCTIONS(X)};
  m.attr("INTEGER_FUNCTIONS") = std::vector<std::string>{GPUGRAPH_SHARED_FUNCTIONS(X) "remainder"};
  m.attr("FLOAT64_FUNCTIONS") = std::vector<std::string>{GPUGRAPH_SHARED_FUNCTIONS(X) "erf", "exp"};
#undef X

  m.def("levels", levels);
  m.def("set_thread_count", set_thread_count);
  m.def("empty", empty);
  m.def("takes", takes_all);
  m.def("are_dense", are_dense);
  m.def("has_bfloat16", has_bfloat16);
  m.def("cache_floats", cache_floats);
  m.def("has_tiles",
        [](Int tile, Int height, Int width) { return has_tiles({tile, height, width}); });
  m.def("tile_elements",
        [](Int tile, Int height, Int width) { return tile_elements({tile, height, width}); });
  m.def("tile_count", [](Int outputs, Int tile, Int dilation) {
    require(tile > 0 && dilation > 0, "a positive tile and dilation");
    return tile_count(outputs, tile, dilation);
  });
  m.def("trim_memory", trim_memory);
  m.def("reserved_memory", reserved_memory);

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Refusal& error) {
      set_error(error);
    }
  });

  nb::enum_<Pooling>(m, "Pooling")
      .value("MAX", Pooling::max)
      .value("AVERAGE", Pooling::average)
      .value("EXCLUSIVE_AVERAGE", Pooling::exclusive_average);

  nb::enum_<Type>(m, "Type")
      .value("FLOAT32", Type::float32)
      .value("INT32", Type::int32)
      .value("INT64", Type::int64)
      .value("FLOAT64", Type::float64)
      .value("BOOL", Type::boolean);

  nb::class_<Program>(m, "Program").def("__init__", make_program);

  nb::class_<Queue> queues(m, "Queue");
  bind_norms(queues);
  queues
      .def("__init__", [](Queue* self, const std::string& level,
                          bool records) { new (self) Queue(kernels_named(level), records); })
      .def_prop_ro("lanes", [](const Queue& queue) { return queue.kernels.lanes; })
      .def("copy", &Queue::copy)
      .def("pack", &Queue::pack)
      .def("conv", &Queue::conv)
      .def("winograd_pack", &Queue::winograd_pack)
      .def("winograd", &Queue::winograd)
      .def("depthwise", &Queue::depthwise)
      .def("depthwise_grad", &Queue::depthwise_grad)
      .def("weight_grad", &Queue::weight_grad)
      .def("pool_grad", &Queue::pool_grad)
      .def("conv_dots", &Queue::conv_dots)
      .def("conv_pairs", &Queue::conv_pairs)
      .def("gather", &Queue::gather)
      .def("gather_joined", &Queue::gather_joined)
      .def("scatter_add", &Queue::scatter_add)
      .def("merge_rows", &Queue::merge_rows)
      .def("put_rows", &Queue::put_rows)
      .def("uniform", &Queue::uniform)
      .def("draw", &Queue::draw)
      .def("extreme", &Queue::extreme)
      .def("argmax", &Queue::argmax)
      .def("region_argmax", &Queue::region_argmax)
      .def("pool_pick", &Queue::pool_pick)
      .def("largest", &Queue::largest)
      .def("running", &Queue::running)
      .def("region_product", &Queue::region_product)
      .def("path_sums", &Queue::path_sums)
      .def("path_sums_grad", &Queue::path_sums_grad, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg("dmoves").none() = nb::none())
      .def("best_path", &Queue::best_path)
      .def("edit_distance", &Queue::edit_distance)
      .def("side_by_side", &Queue::side_by_side)
      .def("matmul", &Queue::matmul, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::arg().none())
      .def("pool", &Queue::pool)
      .def("sum", &Queue::sum)
      .def("fused", &Queue::fused, nb::arg(), nb::arg(), nb::arg().none())
      .def("update", &Queue::update, nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("outs").none() = nb::none())
      .def("eager",
           [](const Queue& queue, nb::object translate, nb::object fallback) {
             return eager_function(queue.kernels, std::move(translate), std::move(fallback));
           })
      .def("replay", &Queue::replay)
      .def("__len__", &Queue::size);
}
