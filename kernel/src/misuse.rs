//! Programs that must not compile. Each follows a twin that does, and differs from it only in the
//! misuse, so that it can fail for no other reason.

/// A DPC is a plain function of the time, and every call that waits is `async`.
///
/// ```
/// use ironband_kernel::{Connection, Instant};
/// async fn on_disconnect_reply(connection: Connection<'_>, _now: Instant) {
///     connection.close().await;
/// }
/// ```
///
/// ```compile_fail,E0728
/// use ironband_kernel::{Connection, Instant};
/// fn on_disconnect_reply(connection: Connection<'_>, _now: Instant) {
///     connection.close().await;
/// }
/// ```
///
/// The steps that the node calls from its DPC give their results at once: none is a future.
///
/// ```
/// use ironband_hca::{Instant, verbs::Verbs};
/// fn dpc<'m>(
///     verbs: &dyn Verbs<'m>,
///     management: &mut ironband_cm::Management<'m>,
///     ipoib: &mut ironband_ipoib::Ipoib<'m>,
///     now: Instant,
/// ) -> bool {
///     verbs.service(now) | management.step(now) | ipoib.step(now, management)
/// }
/// ```
///
/// Leaving out the `await` is refused too, wherever warnings are errors.
///
/// ```
/// #![deny(unused_must_use)]
/// fn dpc(task: ironband_kernel::Task<'_>) {
///     task.poll_again();
/// }
/// ```
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// fn dpc(task: ironband_kernel::Task<'_>) {
///     task.yield_now();
/// }
/// ```
mod failure_2b_waiting_in_a_dpc {}

/// Closing takes the handle.
///
/// ```
/// async fn main_task(client: ironband_kernel::Client<'_>) {
///     let _ = client.listen(7);
///     client.close().await;
/// }
/// ```
///
/// ```compile_fail,E0382
/// async fn main_task(client: ironband_kernel::Client<'_>) {
///     client.close().await;
///     let _ = client.listen(7);
/// }
/// ```
///
/// ```
/// async fn main_task(connection: ironband_kernel::Connection<'_>) {
///     let _ = connection.receive().await;
///     connection.close().await;
/// }
/// ```
///
/// ```compile_fail,E0382
/// async fn main_task(connection: ironband_kernel::Connection<'_>) {
///     connection.close().await;
///     let _ = connection.receive().await;
/// }
/// ```
///
/// ```
/// async fn main_task(region: ironband_kernel::Region<'_>) {
///     let _ = region.write(0, b"late");
///     let _ = region.deregister().await;
/// }
/// ```
///
/// ```compile_fail,E0382
/// async fn main_task(region: ironband_kernel::Region<'_>) {
///     let _ = region.deregister().await;
///     let _ = region.write(0, b"late");
/// }
/// ```
mod failure_2b_using_a_closed_handle {}

/// A call in progress borrows its handle.
///
/// ```
/// async fn main_task(connection: ironband_kernel::Connection<'_>) {
///     let pending = connection.receive();
///     let _ = pending.await;
///     connection.close().await;
/// }
/// ```
///
/// ```compile_fail,E0505
/// async fn main_task(connection: ironband_kernel::Connection<'_>) {
///     let pending = connection.receive();
///     connection.close().await;
///     let _ = pending.await;
/// }
/// ```
mod closing_a_handle_during_a_call {}

/// A request takes its buffer.
///
/// ```
/// use ironband_kernel::{Buffer, Connection};
/// fn post<'m>(connection: &Connection<'m>, mut buffer: Buffer<'m>) {
///     buffer.fill(0);
///     let _ = connection.post_receive(buffer);
/// }
/// ```
///
/// ```compile_fail,E0382
/// use ironband_kernel::{Buffer, Connection};
/// fn post<'m>(connection: &Connection<'m>, mut buffer: Buffer<'m>) {
///     let _ = connection.post_receive(buffer);
///     buffer.fill(0);
/// }
/// ```
mod touching_a_posted_buffer {}

/// Handles stay on the node's core.
///
/// ```
/// fn main_task(connection: ironband_kernel::Connection<'_>) -> impl Sized {
///     connection
/// }
/// ```
///
/// ```compile_fail
/// fn main_task(connection: ironband_kernel::Connection<'_>) -> impl Send {
///     connection
/// }
/// ```
mod sending_a_handle_to_another_core {}
