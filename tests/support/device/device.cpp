// A PrivateUse1 device in host memory. It has storages, generators and an autograd thread of its own, and PyTorch
// refuses to read it from the host. Its ops run through the CPU's kernels.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

using namespace at;

// `Meters` in __init__.py has the same fields, and says what they mean.
struct Meters {
  std::atomic<int64_t> syncs, bytes_to_host, kernels, live_bytes, peak_bytes, capacity, refuses_float64;
};
extern "C" {
Meters meters;
}

namespace {

constexpr auto TYPE = DeviceType::PrivateUse1;
const Device DEVICE(TYPE, 0);
const c10::DispatchKeySet KEYS(DispatchKey::PrivateUse1);

// Memory

constexpr size_t HEADER = 64;  // Holds the size of a block, and keeps its data aligned.

void release(void* block) {
  if (!block) return;
  meters.live_bytes -= *static_cast<int64_t*>(block);
  free(block);
}

struct MeteredAllocator final : c10::DeviceAllocator {
  DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, nullptr, &release, DEVICE};
    int64_t needed = meters.live_bytes + size;
    bool has_room = !meters.capacity || needed <= meters.capacity;
    void* block = has_room ? aligned_alloc(HEADER, (size + 2 * HEADER - 1) / HEADER * HEADER) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, block, "fake out of memory. Tried to allocate ", size, " bytes.");
    *static_cast<int64_t*>(block) = size;
    meters.peak_bytes = std::max<int64_t>(meters.peak_bytes, meters.live_bytes += size);
    return {static_cast<char*>(block) + HEADER, block, &release, DEVICE};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const DataPtr&, Stream) override {}
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { meters.peak_bytes = meters.live_bytes.load(); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = meters.live_bytes;
    stats.allocated_bytes[0].peak = meters.peak_bytes;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override {
    int64_t total = meters.capacity ? meters.capacity.load() : int64_t(1) << 40;
    return {std::max<int64_t>(0, total - meters.live_bytes), total};
  }
} allocator;

void resize_storage(const Storage& storage, size_t size) {
  auto data = allocator.allocate(size);
  if (size && storage.nbytes()) memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

void make_room_for(const Tensor& tensor) {
  size_t size =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() && size > tensor.storage().nbytes()) resize_storage(tensor.storage(), size);
}

// Random numbers

struct DeviceGenerator final : c10::GeneratorImpl {
  Generator on_cpu;
  explicit DeviceGenerator(Generator on_cpu) : GeneratorImpl(DEVICE, KEYS), on_cpu(on_cpu) {}
  void set_current_seed(uint64_t seed) override { on_cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return on_cpu.current_seed(); }
  uint64_t seed() override { return on_cpu.seed(); }
  void set_offset(uint64_t offset) override { on_cpu.set_offset(offset); }
  uint64_t get_offset() const override { return on_cpu.get_offset(); }
  void set_state(const TensorImpl& state) override { on_cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<TensorImpl> get_state() const override { return on_cpu.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { return new DeviceGenerator(on_cpu.clone()); }
};

Generator new_generator() { return make_generator<DeviceGenerator>(at::detail::createCPUGenerator(1)); }

Generator& default_generator() {
  static auto* generator = new Generator(new_generator());
  return *generator;
}

// While it lives, the CPU's kernels draw from the device's default generator.
struct DeviceDraws {
  Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor cpu_state = cpu.get_state();
  DeviceDraws() { cpu.set_state(default_generator().get_state()); }
  ~DeviceDraws() {
    default_generator().set_state(cpu.get_state());
    cpu.set_state(cpu_state);
  }
};

// The device: one of it, with one stream

struct OneDevice final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return TYPE; }
  Device exchangeDevice(Device) const override { return DEVICE; }
  Device getDevice() const override { return DEVICE; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, DEVICE); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

struct Hooks final : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator(); }
  Generator getNewGenerator(DeviceIndex) const override { return new_generator(); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetDefaultCPUAllocator(); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override { resize_storage(storage, size); }
};

// Ops

// A kernel's own trips to the host are not metered, since a real device makes none.
thread_local int kernel_depth = 0;
struct InKernel {
  InKernel() { ++kernel_depth; }
  ~InKernel() { --kernel_depth; }
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  InKernel in_kernel;
  ++meters.kernels;
  if (kernel_depth == 1 && op.schema().name() == "aten::equal") ++meters.syncs;
  for (auto argument = stack->end() - op.schema().arguments().size(); argument != stack->end(); ++argument) {
    if (argument->isGenerator() && argument->toGenerator().device() == DEVICE) {
      *argument = argument->toGenerator().get<DeviceGenerator>()->on_cpu;
      return native::cpu_fallback(op, stack);
    }
  }
  std::optional<DeviceDraws> draws;
  if (op.hasTag(Tag::nondeterministic_seeded)) draws.emplace();
  native::cpu_fallback(op, stack);
}

ScalarType allowed(std::optional<ScalarType> dtype) {
  auto type = c10::dtype_or_default(dtype);
  TORCH_CHECK_TYPE(!meters.refuses_float64 || type != kDouble, "Cannot convert a MPS Tensor to float64 dtype");
  return type;
}

#define OPTIONS std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device>, std::optional<bool>

Tensor new_empty(IntArrayRef sizes, OPTIONS, std::optional<MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, KEYS, allowed(dtype), format);
}

Tensor new_empty_strided(IntArrayRef sizes, IntArrayRef strides, OPTIONS) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, KEYS, allowed(dtype));
}

// The same memory, as a tensor of the CPU.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto alias = from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), TensorOptions().dtype(tensor.dtype()));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  if (!kernel_depth && to.is_cpu()) {
    ++meters.syncs;
    meters.bytes_to_host += from.nbytes();
  }
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

Scalar read_scalar(const Tensor& tensor) {
  if (!kernel_depth) ++meters.syncs;
  return on_host(tensor).item();
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  make_room_for(tensor);
  return tensor;
}

Tensor& set_to(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  if (strides.size() == sizes.size()) impl->set_sizes_and_strides(sizes, strides);
  else impl->set_sizes_contiguous(sizes);
  make_room_for(tensor);
  return tensor;
}

Tensor& set_to_storage(Tensor& tensor, Storage storage) {
  return set_to(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {1});
}

Tensor& set_to_tensor(Tensor& tensor, const Tensor& other) {
  return set_to(tensor, other.storage(), other.storage_offset(), other.sizes(), other.strides());
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.storage().is_alias_of(b.storage()) && a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

}  // namespace

REGISTER_ALLOCATOR(TYPE, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, OneDevice);

TORCH_LIBRARY(fake, m) {
  RegisterPrivateUse1HooksInterface(new Hooks());
  m.def("get_rng_state", []() { return default_generator().get_state(); });
  m.def("set_rng_state", [](const Tensor& state) { default_generator().set_state(state); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", new_empty);
  m.impl("empty_strided", new_empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("_local_scalar_dense", read_scalar);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("is_set_to", is_same_view);
  m.impl("set_.source_Storage_storage_offset", set_to);
  m.impl("set_.source_Storage", set_to_storage);
  m.impl("set_.source_Tensor", set_to_tensor);
}
