#include "bindings/torch_host.h"

#include <algorithm>
#include <exception>
#include <string>
#include <utility>

#include "bindings/torch_random.h"
#include "support/error.h"

namespace flyback {
namespace {

// A HostValue is a pointer with its kind in the low bits. What the plan allocates gets a Python object only if Python
// is to see it.
enum class ValueKind : std::uint8_t { Object = 0, Tensor = 1, GpuMemory = 2 };
constexpr std::uintptr_t kKindMask = 3;

ValueKind kind_of(HostValue value) {
  return static_cast<ValueKind>(reinterpret_cast<std::uintptr_t>(value) & kKindMask);
}

template <class Pointer>
Pointer untag(HostValue value) {
  return reinterpret_cast<Pointer>(reinterpret_cast<std::uintptr_t>(value) & ~kKindMask);
}

HostValue tag(void* pointer, ValueKind kind) {
  return reinterpret_cast<HostValue>(reinterpret_cast<std::uintptr_t>(pointer) | static_cast<std::uintptr_t>(kind));
}

nb::list to_list(Dims dims) {
  nb::list list;
  for (const std::int64_t dim : dims) list.append(dim);
  return list;
}

}  // namespace

// A handle to a value's tensor, for a scope.
class TorchHost::Handle {
 public:
  Handle(TorchHost& host, HostValue value) : api_(host.api_) {
    if (value == nullptr || kind_of(value) == ValueKind::Tensor) {
      tensor_ = untag<TorchApi::Tensor>(value);
    } else if (api_.objects_embed_handles) {
      tensor_ = TorchApi::embedded_handle(untag<PyObject*>(value));
    } else {
      host.lock();
      api_.check(api_.tensor_from_pyobject(untag<PyObject*>(value), &tensor_), "take a tensor from Python");
      is_owned_ = true;
    }
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (is_owned_) api_.delete_tensor(tensor_);
  }

  operator TorchApi::Tensor() const { return tensor_; }  // NOLINT(google-explicit-constructor): it stands for one

 private:
  const TorchApi& api_;
  TorchApi::Tensor tensor_ = nullptr;
  bool is_owned_ = false;
};

TorchHost::PlainOps::PlainOps(const TorchApi& api)
    : api_(api),
      had_grad_(api.is_grad_enabled()),
      device_types_{static_cast<std::int8_t>(api.cpu_device), static_cast<std::int8_t>(api.cuda_device)} {
  api_.set_grad_enabled(false);
  for (std::size_t device = 0; device < device_types_.size(); ++device) {
    had_autocast_[device] = api_.is_autocast_enabled(device_types_[device]);
    if (had_autocast_[device]) api_.set_autocast_enabled(device_types_[device], false);
  }
}

TorchHost::PlainOps::~PlainOps() {
  api_.set_grad_enabled(had_grad_);
  for (std::size_t device = 0; device < device_types_.size(); ++device) {
    if (had_autocast_[device]) api_.set_autocast_enabled(device_types_[device], true);
  }
}

TorchHost::TorchHost(int cuda_device, const Callees& callees) : api_(torch_api()), callees_(&callees) {
  if (cuda_device < 0) return;
  use_gpu(cuda_device);
  make_gpu_current();
}

TorchHost::TorchHost(ForKernel kernel) : api_(torch_api()), follows_tensors_(true) {
  if (kernel.cuda_device >= 0) use_gpu(kernel.cuda_device);
}

void TorchHost::use_gpu(int ordinal) {
  cuda_api_ = &torch_cuda_api();
  cuda_device_ = ordinal;
}

// Raw allocations go to PyTorch's current device, which need not be that of the driver's current context.
void TorchHost::make_gpu_current() {
  if (device_guard_ == nullptr) api_.check(cuda_api_->create_guard(cuda_device_, &device_guard_), "switch to the GPU");
}

TorchHost::~TorchHost() {
  if (device_guard_ != nullptr) cuda_api_->delete_guard(device_guard_);
  lock();
}

void TorchHost::lock() noexcept {
  if (unlocked_thread_ != nullptr) PyEval_RestoreThread(std::exchange(unlocked_thread_, nullptr));
}

void TorchHost::expect_long_work() {
  if (unlocked_thread_ == nullptr) unlocked_thread_ = PyEval_SaveThread();
}

nb::object TorchHost::to_python(HostValue value) {
  lock();
  if (value == nullptr) return nb::none();
  if (kind_of(value) == ValueKind::Object) return nb::borrow(untag<PyObject*>(value));
  FLYBACK_ASSERT(kind_of(value) == ValueKind::Tensor, "bare memory cannot go to Python");
  return api_.to_python(untag<TorchApi::Tensor>(value));
}

bool TorchHost::read_tensor(HostValue value, TensorInfo& tensor) {
  if (kind_of(value) == ValueKind::Object && !is_plain_tensor(untag<PyObject*>(value))) return false;
  const Handle handle(*this, value);
  std::int32_t layout = 0;
  std::int32_t dtype = 0;
  std::int64_t rank = 0;
  std::int64_t* sizes = nullptr;
  std::int64_t* strides = nullptr;
  if (api_.get_layout(handle, &layout) != 0 || layout != api_.strided_layout || api_.get_dtype(handle, &dtype) != 0 ||
      api_.get_dim(handle, &rank) != 0 || api_.get_sizes(handle, &sizes) != 0 ||
      api_.get_strides(handle, &strides) != 0) {
    return false;
  }
  tensor = {nullptr, api_.dtype_of(dtype), device_of(handle), Dims(sizes, rank), Dims(strides, rank)};
  if (tensor.device == Device::Other) return true;

  void* data = nullptr;
  std::int64_t offset = 0;
  if (api_.get_data_ptr(handle, &data) != 0 || api_.get_storage_offset(handle, &offset) != 0) return false;
  // A view of a storage with no memory has its offset for an address.
  if (reinterpret_cast<std::intptr_t>(data) != offset * bytes_of(tensor.dtype)) {
    tensor.data = static_cast<std::byte*>(data);
  }
  return true;
}

// A class with its own __torch_dispatch__, such as FakeTensor, need not keep its values where its pointer says.
bool TorchHost::is_plain_tensor(PyObject* object) {
  lock();
  const nb::handle type = nb::handle(object).type();
  if (type.is(api_.tensor_type) || type.is(api_.parameter_type)) return true;
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(api_.tensor_type.ptr())) &&
         nb::getattr(type, "__torch_dispatch__").is(api_.plain_dispatch);
}

bool TorchHost::is_negated(HostValue tensor) {
  return TorchApi::required(api_.is_negated, "is_neg")(Handle(*this, tensor));
}

void TorchHost::bump_version(HostValue tensor) {
  try {
    api_.bump_version(Handle(*this, tensor));
  } catch (const std::exception& error) {
    const std::string message = error.what();  // a backtrace follows its first line
    throw InputError(message.substr(0, message.find('\n')));
  }
}

Device TorchHost::device_of(TorchApi::Tensor tensor) {
  std::int32_t type = 0;
  api_.check(api_.get_device_type(tensor, &type), "read a tensor's device");
  if (type == api_.cpu_device) return Device::Cpu;
  if (type != api_.cuda_device) return Device::Other;
  std::int32_t index = 0;
  api_.check(api_.get_device_index(tensor, &index), "read a tensor's device");
  if (follows_tensors_ && cuda_device_ < 0) use_gpu(index);
  return index == cuda_device_ ? Device::Cuda : Device::Other;
}

std::optional<std::int64_t> TorchHost::read_integer(HostValue value) {
  const nb::object object = to_python(value);
  if (!PyLong_Check(object.ptr())) return std::nullopt;
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  return overflow == 0 ? std::optional(integer) : std::nullopt;
}

std::optional<double> TorchHost::read_real(HostValue value) {
  const nb::object object = to_python(value);
  double real = 0;
  const bool is_number = PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr());
  return is_number && nb::try_cast(object, real) ? std::optional(real) : std::nullopt;
}

std::string TorchHost::type_name(HostValue value) {
  const nb::object object = to_python(value);
  const std::string name = concat("a value of type ", nb::inst_name(object).c_str());
  return nb::isinstance(object, api_.tensor_type) ? name + " with no strided memory of its own" : name;
}

Allocation TorchHost::allocate(DType dtype, Device device, Dims sizes, Dims strides) {
  const bool on_gpu = device == Device::Cuda;
  TorchApi::Tensor tensor = nullptr;
  if (api_.empty_strided(std::ssize(sizes), sizes.data(), strides.data(),
                         api_.dtype_codes[static_cast<std::size_t>(dtype)], on_gpu ? api_.cuda_device : api_.cpu_device,
                         on_gpu ? cuda_device_ : -1, &tensor) != 0) {
    return allocate_in_python(dtype, device, sizes, strides);
  }
  void* data = nullptr;
  if (api_.get_data_ptr(tensor, &data) != 0) {
    api_.delete_tensor(tensor);
    api_.fail("read a new tensor's address");
  }
  return {tag(tensor, ValueKind::Tensor), static_cast<std::byte*>(data)};
}

Allocation TorchHost::allocate_bytes(Device device, std::int64_t bytes) {
  const std::int64_t stride = 1;
  if (device == Device::Cpu) return allocate(DType::UInt8, device, {&bytes, 1}, {&stride, 1});
  make_gpu_current();
  void* memory = nullptr;
  if (bytes < 0 || cuda_api_->raw_alloc(bytes, &memory) != 0) {
    return allocate_in_python(DType::UInt8, device, {&bytes, 1}, {&stride, 1});
  }
  return {tag(memory, ValueKind::GpuMemory), static_cast<std::byte*>(memory)};
}

// The C functions swallow their exceptions. Trying again here raises the one that callers catch, OutOfMemoryError.
Allocation TorchHost::allocate_in_python(DType dtype, Device device, Dims sizes, Dims strides) {
  lock();
  const std::string place = device == Device::Cuda ? concat("cuda:", cuda_device_) : "cpu";
  nb::object tensor = nb::module_::import_("torch").attr("empty_strided")(
      to_list(sizes), to_list(strides), nb::arg("dtype") = python_dtype(dtype), nb::arg("device") = place.c_str());
  TensorInfo info;
  if (!read_tensor(tag(tensor.ptr(), ValueKind::Object), info)) throw InputError("PyTorch allocated no real tensor");
  return {to_host_value(std::move(tensor)), info.data};
}

HostValue TorchHost::view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) {
  TorchApi::Tensor tensor = nullptr;
  api_.check(
      api_.reinterpret_tensor(Handle(*this, base), std::ssize(sizes), sizes.data(), strides.data(), offset, &tensor),
      "make a view");
  return tag(tensor, ValueKind::Tensor);
}

HostValue TorchHost::tracked_view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) {
  use_plain_ops();
  const nb::object tensor = to_python(base);
  const nb::object start = tensor.attr("storage_offset")() + nb::int_(offset);
  return to_host_value(tensor.attr("as_strided")(to_list(sizes), to_list(strides), start));
}

HostValue TorchHost::copy(HostValue tensor, Dims strides) {
  use_plain_ops();
  const nb::object source = to_python(tensor);
  return to_host_value(source.attr("new_empty_strided")(source.attr("shape"), to_list(strides)).attr("copy_")(source));
}

// A storage that cannot be resized has borrowed its memory, from NumPy or a file.
bool TorchHost::is_sole_owner(HostValue tensor) {
  lock();
  const nb::handle object = untag<PyObject*>(tensor);
  if (kind_of(tensor) != ValueKind::Object || Py_REFCNT(object.ptr()) != 1) return false;
  if (nb::cast<int>(object.attr("_use_count")()) != 1 || nb::cast<bool>(object.attr("_is_view")())) return false;
  const nb::module_ torch = nb::module_::import_("torch");
  // How many references a storage has by itself differs between releases.
  const auto holders = [&](nb::handle of) {
    const nb::object storage = of.attr("untyped_storage")();
    const int count = nb::cast<int>(torch.attr("_C").attr("_storage_Use_Count")(storage.attr("_cdata")));
    return nb::cast<bool>(storage.attr("resizable")()) ? count + Py_REFCNT(storage.ptr()) : -1;
  };
  static Py_ssize_t of_new_tensor = 0;  // the GIL guards it
  if (of_new_tensor == 0) of_new_tensor = holders(torch.attr("empty")(1, nb::arg("device") = "cpu"));
  return holders(object) == of_new_tensor;
}

HostValue TorchHost::make_integer(std::int64_t value) {
  lock();
  return to_host_value(nb::int_(value));
}

HostValue TorchHost::share(HostValue value) { return to_host_value(to_python(value)); }

void TorchHost::release(HostValue value) noexcept {
  switch (kind_of(value)) {
    case ValueKind::Object:
      lock();
      Py_DECREF(untag<PyObject*>(value));
      break;
    case ValueKind::Tensor: api_.delete_tensor(untag<TorchApi::Tensor>(value)); break;
    case ValueKind::GpuMemory: cuda_api_->raw_delete(untag<void*>(value)); break;
  }
}

void TorchHost::call(const HostCall& call, std::span<const HostValue> operands, std::span<HostValue> results) {
  lock();
  if (std::holds_alternative<ReserveRandom>(call.routine)) {
    std::ranges::transform(reserve_random(cuda_device_, read_integer(operands[0]).value()), results.begin(),
                           [&](std::int64_t result) { return make_integer(result); });
    return;
  }
  use_plain_ops();
  const nb::object result = (*(*callees_)[call.callee])([&](std::size_t index) { return to_python(operands[index]); });
  if (results.empty()) return;
  std::size_t count = 0;
  collect_results(call, result, results, count);
  if (count != results.size()) {
    throw InputError(concat(call.op, " returned ", count, " values, but ", results.size(), " when it was traced"));
  }
}

void TorchHost::collect_results(const HostCall& call, nb::handle result, std::span<HostValue> results,
                                std::size_t& count) {
  if (PyTuple_Check(result.ptr())) {
    for (const nb::handle item : nb::borrow<nb::tuple>(result)) collect_results(call, item, results, count);
  } else if (PyList_Check(result.ptr())) {
    for (const nb::handle item : nb::borrow<nb::list>(result)) collect_results(call, item, results, count);
  } else if (PyDict_Check(result.ptr())) {
    for (const auto [key, item] : nb::borrow<nb::dict>(result)) collect_results(call, item, results, count);
  } else if (const std::size_t index = count++; index < results.size() && !result.is_none()) {
    // The imaginary part of a conjugate is negated lazily, by a flag that a kernel would not see.
    const bool is_negated = !call.is_library && call.results[index].kind == Binding::Kind::Tensor &&
                            is_plain_tensor(result.ptr()) && result.attr("is_neg")().is(Py_True);
    results[index] = to_host_value(is_negated ? result.attr("resolve_neg")() : nb::borrow(result));
  }
}

void TorchHost::cpu_matmul(HostValue out, HostValue a, HostValue b, HostValue bias) {
  use_plain_ops();
  const bool is_long = unlocked_thread_ != nullptr;
  const Handle product(*this, out);
  const Handle left(*this, a);
  const Handle right(*this, b);
  const Handle addend(*this, bias);
  if (is_long) expect_long_work();  // a Handle may have taken the GIL back
  std::int64_t rank = 0;
  api_.check(api_.get_dim(product, &rank), "read a tensor's rank");
  const auto multiply = rank == 3 ? api_.cpu_bmm_out : api_.cpu_mm_out;
  api_.check(bias != nullptr ? api_.cpu_addmm_out(product, addend, left, right, 1, 1) : multiply(product, left, right),
             "multiply matrices");
}

void TorchHost::parallel_for(std::int64_t count, std::int64_t grain, RangeFunction* body, void* context) {
  api_.check(api_.parallel_for(0, count, grain, body, context), "run a kernel on its threads");
}

void* TorchHost::begin_span(const char* name) {
  void* record = nullptr;
  if (api_.is_profiling != nullptr && api_.is_profiling()) api_.begin_record(name, nullptr, nullptr, 0, &record);
  return record;
}

void TorchHost::end_span(void* span) noexcept { api_.end_record(span); }

void* TorchHost::stream() {
  void* stream = nullptr;
  api_.check(cuda_api_->get_current_stream(cuda_device_, &stream), "find the current CUDA stream");
  return stream;
}

// A thread lets go of the GIL just before it waits, so it may not have reached the driver yet. Nothing between the look
// at the threads and the return runs Python code, which could let them move on.
bool TorchHost::pause_other_threads() {
  lock();
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::object waits[] = {torch.attr("cuda").attr("synchronize").attr("__code__"),
                              torch.attr("accelerator").attr("synchronize").attr("__code__")};
  const nb::dict frames = nb::borrow<nb::dict>(nb::module_::import_("sys").attr("_current_frames")());
  for (const auto [thread, frame] : frames) {
    const nb::object code = frame.attr("f_code");
    if (std::ranges::any_of(waits, [&](const nb::object& wait) { return wait.is(code); })) return false;
  }
  return true;
}

void TorchHost::use_plain_ops() {
  if (!plain_ops_) plain_ops_.emplace(api_);
}

}  // namespace flyback
