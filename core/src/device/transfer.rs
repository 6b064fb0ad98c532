//! Copies between the host and a device.

use std::collections::VecDeque;

use super::cuda::Pinned;
use super::{Device, host};
use crate::{Result, ensure};

/// One buffer being filled, one being copied, and one to absorb jitter.
pub(crate) const STAGING_SLOTS: usize = 3;

impl Device {
    /// Copies in stream order. `bytes` may be reused on return.
    pub(crate) fn upload(self, address: u64, bytes: &[u8]) -> Result<()> {
        match self.gpu()? {
            _ if bytes.is_empty() => {}
            Some(gpu) => gpu.upload(address, bytes)?,
            // SAFETY: the address is of live memory that nothing else is using.
            None => unsafe { host::pointer(address).copy_from(bytes.as_ptr(), bytes.len()) },
        }
        Ok(())
    }

    /// Waits for the work before it.
    pub(crate) fn download(self, address: u64, bytes: &mut [u8]) -> Result<()> {
        match self.gpu()? {
            _ if bytes.is_empty() => {}
            Some(gpu) => gpu.download(address, bytes)?,
            // SAFETY: the address is of live memory that nothing is writing.
            None => unsafe { host::pointer(address).copy_to(bytes.as_mut_ptr(), bytes.len()) },
        }
        Ok(())
    }

    pub(crate) fn zero(self, address: u64, bytes: usize) -> Result<()> {
        match self.gpu()? {
            _ if bytes == 0 => {}
            Some(gpu) => gpu.zero(address, bytes)?,
            // SAFETY: the address is of live memory that nothing else is using.
            None => unsafe { host::pointer(address).write_bytes(0, bytes) },
        }
        Ok(())
    }

    /// A way to send up to `bytes` at a time without waiting for the device.
    pub(crate) fn staging(self, bytes: usize) -> Result<Staging> {
        let slots = self.gpu()?.map(|gpu| (0..STAGING_SLOTS).map(|_| Pinned::new(&gpu, bytes)).collect());
        Ok(Staging { slots: slots.transpose()?.unwrap_or_default(), bytes })
    }
}

/// Pinned buffers that take turns, oldest first. The CPU needs none.
pub(crate) struct Staging {
    slots: VecDeque<Pinned>,
    bytes: usize,
}

impl Staging {
    /// Has `fill` write the `len` bytes that are bound for `address`, and copies them there in stream order.
    pub(crate) fn send(&mut self, address: u64, len: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        ensure!(len <= self.bytes, Invalid, "{len} bytes do not fit a staging buffer of {}", self.bytes);
        match self.slots.front_mut() {
            _ if len == 0 => fill(&mut []),
            // SAFETY: the address is of live memory that nothing else is using.
            None => fill(unsafe { std::slice::from_raw_parts_mut(host::pointer(address), len) }),
            Some(slot) => {
                fill(&mut slot.wait()?[..len])?;
                slot.send(address, len)?;
                self.slots.rotate_left(1);
                Ok(())
            }
        }
    }

    pub(crate) fn host_bytes(&self) -> usize {
        self.slots.len() * self.bytes
    }
}

/// Follows a few bytes of device memory without ever waiting for the device.
pub(crate) struct Watch {
    device: Device,
    bytes: usize,
    slot: Option<Pinned>,
    asked: bool,
}

impl Watch {
    pub(crate) fn new(device: Device, bytes: usize) -> Result<Self> {
        let slot = device.gpu()?.map(|gpu| Pinned::new(&gpu, bytes)).transpose()?;
        Ok(Self { device, bytes, slot, asked: false })
    }

    /// The copy that has landed since the last poll, if one has; another is then queued.
    pub(crate) fn poll(&mut self, address: u64) -> Result<Option<Vec<u8>>> {
        let Some(slot) = &mut self.slot else {
            let mut copy = vec![0; self.bytes];
            return self.device.download(address, &mut copy).map(|()| Some(copy));
        };
        let Some(contents) = slot.if_idle()? else { return Ok(None) };
        let copy = std::mem::take(&mut self.asked).then(|| contents.to_vec());
        slot.fetch(address)?;
        self.asked = true;
        Ok(copy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes_make_the_round_trip(device: Device) {
        let block = device.allocate(8, &"copy".into()).unwrap();
        device.upload(block.address(), &[9; 8]).unwrap();
        device.zero(block.address() + 6, 1).unwrap();
        let mut staging = device.staging(2).unwrap();
        for place in 0..5 {
            let fill = |bytes: &mut [u8]| {
                bytes.fill(place + 1);
                Ok(())
            };
            staging.send(block.address() + u64::from(place), 1, fill).unwrap();
        }
        assert!(staging.send(block.address(), 3, |_| Ok(())).is_err());
        let (mut watch, mut copy) = (Watch::new(device, 8).unwrap(), [0; 8]);
        watch.poll(block.address()).unwrap();
        device.download(block.address(), &mut copy).unwrap();
        assert_eq!(copy, [1, 2, 3, 4, 5, 9, 0, 9]);
        assert_eq!(watch.poll(block.address()).unwrap().unwrap(), copy);
    }

    #[test]
    fn bytes_make_the_round_trip_on_the_cpu() {
        bytes_make_the_round_trip(Device::cpu());
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn bytes_make_the_round_trip_on_the_gpu() {
        bytes_make_the_round_trip(Device::cuda(0));
    }
}
