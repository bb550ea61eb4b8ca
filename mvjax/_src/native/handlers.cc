// What the library exports. It is compiled once for each instruction set; calls.py is its caller.
#include "moments.h"
#include "scoring.h"
#include "threads.h"

namespace mvjax {
namespace {

void Require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

template <typename Value>
Value Present(ffi::ErrorOr<Value> value) {
  Require(value.has_value(), "an array or a setting is missing");
  return *value;
}

// One call's arrays and settings. No pointer is handed out until its type and size are checked.
struct Call {
  ffi::ThreadPool pool;
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  ffi::Dictionary settings;
  ffi::Promise done;

  ffi::AnyBuffer argument(size_t i) const { return Present(arguments.get<ffi::AnyBuffer>(i)); }
  ffi::AnyBuffer result(size_t i) const { return *Present(results.get<ffi::AnyBuffer>(i)); }
  int64_t number(const char* name) const { return Present(settings.get<int64_t>(name)); }
};

int64_t Size(ffi::AnyBuffer array) { return static_cast<int64_t>(array.element_count()); }

int64_t Length(ffi::AnyBuffer array, size_t axis) {
  Require(axis < array.dimensions().size(), "an array has too few axes");
  return array.dimensions()[axis];
}

template <typename T>
T* Data(ffi::AnyBuffer array, int64_t size) {
  const ffi::DataType real = sizeof(T) == 4 ? ffi::F32 : ffi::F64;
  Require(array.element_type() == (std::is_integral_v<T> ? ffi::S32 : real), "a type is wrong");
  Require(Size(array) == size, "an array has the wrong size");
  return static_cast<T*>(array.untyped_data());
}

// An empty array stands for one that is absent.
template <typename T>
T* DataOrNull(ffi::AnyBuffer array, int64_t size) {
  return Size(array) ? Data<T>(array, size) : nullptr;
}

// The n rows of d entries that an array holds after its first `skip` entries.
Rows RowsOf(ffi::AnyBuffer array, int64_t n, int64_t d, int64_t skip = 0) {
  constexpr ffi::DataType kTypes[] = {ffi::F32, ffi::F64, ffi::U8, ffi::S32, ffi::S64};
  const ffi::DataType* type = std::find(std::begin(kTypes), std::end(kTypes), array.element_type());
  Require(type != std::end(kTypes), "the rows have the wrong type");
  Require(skip >= 0 && Size(array) == skip + n * d, "the rows have the wrong size");
  const char* data = static_cast<char*>(array.untyped_data()) + skip * ffi::ByteWidth(*type);
  return {data, static_cast<Type>(type - kTypes), n, d};
}

Rows FeaturesOf(const Call& call) {
  const int64_t d = call.number("columns"), skip = call.number("skip");
  Require(d > 0, "the rows are empty");
  return RowsOf(call.argument(0), (Size(call.argument(0)) - skip) / d, d, skip);
}

template <typename T>
void Scores(const Call& call) {
  const Rows rows = FeaturesOf(call);
  const ffi::AnyBuffer whiteners = call.argument(2);
  const int64_t d = rows.d, k = call.number("classes"), output = call.number("output");
  const bool is_diagonal = whiteners.dimensions().size() == 2;
  const bool is_shared = Length(whiteners, 0) == 1;
  auto array = [&](size_t i, int64_t size) { return DataOrNull<T>(call.argument(i), size); };
  const T* factors = array(2, (is_shared ? 1 : k) * (is_diagonal ? d : d * d));
  const Classes<T> classes{array(1, k * d), factors, array(3, k), k, d, is_diagonal, is_shared};
  const Planes<T> planes{array(4, d), array(5, k * d), array(6, k), k, d};
  const Model<T> model{classes, planes, array(7, k), call.number("skip_missing") != 0};
  const bool has_classes = classes.means && classes.whiteners && classes.offsets;
  Require(has_classes || (!classes.means && planes.slopes && !model.margins), "no classes");
  Require(!planes.slopes || (planes.centre && planes.offsets), "no planes");

  const int64_t width = Length(call.result(0), 1), ranks = Length(call.result(1), 1);
  Require(0 <= output && output <= static_cast<int>(Output::kTop), "there is no such output");
  Require(width <= (ranks ? ranks : k) && ranks <= k, "the results are too wide");
  const Results<T> results{static_cast<Output>(output), Data<T>(call.result(0), rows.n * width),
                           Data<int32_t>(call.result(1), rows.n * ranks), width, ranks};
  Launch<ScoringJob<T>>(call.pool, call.done, rows, model, results);
}

template <typename T>
void ClassMoments(const Call& call) {
  const Rows features = FeaturesOf(call);
  const Rows targets = RowsOf(call.argument(1), features.n, Length(call.argument(1), 1));
  const int64_t n = features.n, e = features.d + targets.d, k = Length(call.result(0), 0);
  const Batch<T> batch{features, targets, DataOrNull<int32_t>(call.argument(2), n),
                       DataOrNull<T>(call.argument(3), n * k), DataOrNull<T>(call.argument(4), n)};
  Require(k > 0 && k <= std::numeric_limits<int32_t>::max(), "the classes cannot be numbered");
  const bool is_diagonal = call.number("diagonal"), is_pooled = call.number("pooled");
  auto out = [&](size_t i, int64_t size) { return Data<T>(call.result(i), size); };
  T* scatter = out(4, (is_pooled ? 1 : k) * (is_diagonal ? e : e * e));
  const Moments<T> moments{out(0, k), out(1, k), out(2, k * e), out(3, k * e),
                           scatter,   k,         is_diagonal,   is_pooled};
  Launch<MomentsJob<T>>(call.pool, call.done, batch, moments);
}

// Starts a kernel in the type of its first result.
template <void kInFloat(const Call&), void kInDouble(const Call&)>
ffi::Future Start(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Dictionary settings) {
  Call call{pool, arguments, results, settings, {}};
  ffi::Future future(call.done);
  auto launch = [&] { (call.result(0).element_type() == ffi::F32 ? kInFloat : kInDouble)(call); };
  if (ffi::Error error = Attempt(launch); error.failure()) call.done.SetError(error);
  return future;
}

}  // namespace
}  // namespace mvjax

#pragma GCC visibility push(default)

#define MVJAX_HANDLER(name, Kernel)                                      \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                         \
      name, (mvjax::Start<mvjax::Kernel<float>, mvjax::Kernel<double>>), \
      xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs())

MVJAX_HANDLER(score, Scores);
MVJAX_HANDLER(class_moments, ClassMoments);

// The widest vectors, in bits, for which this processor can run a build of the library.
extern "C" int widest_vectors() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return 512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 256;
#endif
  return 128;
}

// Does `count` float32 multiply-adds that touch no memory, to measure the ceiling on one core.
extern "C" float multiply_adds(int64_t count, float factor) {
  using namespace mvjax;
  Vector<float> sums[12];
  for (int i = 0; i < 12; ++i) sums[i] = Broadcast(factor * static_cast<float>(i));
  for (; count > 0; count -= 12 * kLanes<float>) {
    MVJAX_UNROLL
    for (Vector<float>& sum : sums) sum = sum * factor + factor;
  }
  for (int i = 1; i < 12; ++i) sums[0] += sums[i];
  return sums[0][0];
}

#pragma GCC visibility pop
