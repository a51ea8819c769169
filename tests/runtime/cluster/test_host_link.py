import torch

from shardfx.runtime.cluster.host_link import HostLink
from shardfx.runtime.cluster.host_memory import HostMemory

CPU = torch.device("cpu")


def test_a_copy_keeps_strides_and_shared_memory_and_is_made_at_its_wait():
    link, base = HostLink(CPU), torch.zeros(4, 6)
    views = [base.T, base[1:, ::2], base[0].expand(3, 6), torch.ones(0, 2)]
    copy = link.start("download", views)
    base.normal_()
    back = link.wait(link.start("upload", link.wait(copy)))
    torch.testing.assert_close(back, views, rtol=0, atol=0, check_stride=True)
    (address,) = {it.untyped_storage().data_ptr() for it in back[:3]}
    assert address != base.data_ptr()


def test_a_buffer_is_reused_only_once_no_tensor_is_in_it():
    memory = HostMemory(CPU)
    held = torch.empty(0).set_(memory.take(40_000))[5:]
    address = held.untyped_storage().data_ptr()
    other = memory.take(40_000)
    assert other.data_ptr() != address
    del held
    assert memory.take(39_000).data_ptr() == address


def test_growing_batches_do_not_pile_up_buffers():
    memory = HostMemory(CPU)
    for nbytes in range(100_000, 1_000_000, 30_000):
        storages = [memory.take(nbytes) for _ in range(3)]
        storages.clear()
        memory.steps += 1
    assert len(memory._free) + len(memory._returned) == 3
