//! A ublk device that does no work: the most that the kernel's driver allows. It prints its path, and ends with its input.

use std::io::Read;
use std::rc::Rc;

use libublk::ctrl::{UblkCtrl, UblkCtrlBuilder};
use libublk::io::{BufDescList, UblkDev, UblkIOCtx, UblkQueue};
use libublk::{BufDesc, UblkError, UblkFlags, UblkIORes};

const BYTES: u64 = 64 << 30;

fn main() -> Result<(), UblkError> {
    let builder = UblkCtrlBuilder::default().name("null").nr_queues(1).depth(64);
    let control = builder.dev_flags(UblkFlags::UBLK_DEV_F_ADD_DEV).build()?;
    let describe = |device: &mut UblkDev| {
        device.set_default_params(BYTES);
        Ok(())
    };
    let until_told = |control: &UblkCtrl| {
        println!("{}", control.get_bdev_path());
        _ = std::io::stdin().read(&mut [0]);
        _ = control.kill_dev();
    };
    control.run_target(describe, serve, until_told).map(drop)
}

fn serve(number: u16, device: &UblkDev) {
    let buffers = Rc::new(device.alloc_queue_io_bufs());
    let queue = UblkQueue::new(number, device).expect("the device has this queue");
    let queue =
        queue.submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers))).expect("it has its buffers");
    queue.wait_and_handle_io(|queue: &UblkQueue, tag: u16, _: &UblkIOCtx| {
        let done = UblkIORes::Result((queue.get_iod(tag).nr_sectors << 9).cast_signed());
        _ = queue.complete_io_cmd_unified(
            tag,
            BufDesc::Slice(buffers[usize::from(tag)].as_slice()),
            Ok(done),
        );
    });
}
