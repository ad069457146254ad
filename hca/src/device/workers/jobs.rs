//! The workers for objects. An object's job is with one of them at a time.

use super::{objects, qps};
use crate::device::Device;
use crate::device::tables::Job;
use crate::family::{Family, Worker};

pub async fn work<'m, F: Family<'m>>(device: &Device<'m, F>, worker: Worker<'_>) -> ! {
    let jobs = async || loop {
        match worker.until(|| device.tables().jobs.pop()).await {
            Job::Object(object) => objects::reconcile(device, worker, object).await,
            Job::Qp(qp) => qps::reconcile(device, worker, qp).await,
        }
    };
    worker.run(jobs).await
}
