// A device whose guard and hooks do nothing. After a change, raise the number in old_torch.py's key.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

constexpr auto kDevice = c10::DeviceType::PrivateUse1;

struct Hooks : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};

}  // namespace

extern "C" void register_device() {
    c10::impl::DeviceGuardImplRegistrar guard(kDevice, new c10::impl::NoOpDeviceGuardImpl<kDevice>);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
}
