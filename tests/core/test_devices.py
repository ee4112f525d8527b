"""A device's pool of buffers."""

import numpy as np

from hetps._core.devices import Device


def test_a_pooled_buffer_is_reused_only_after_its_last_view_is_gone():
    pool = Device()
    lease = pool.lease(100, np.float32)
    address, view = lease.ctypes.data, lease[10:].reshape(9, 10).T
    del lease
    other = pool.lease(100, np.float32)
    assert other.ctypes.data != address
    del view
    assert pool.lease(100, np.float32).ctypes.data == address
