// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * Getting round a bug with the file system's shadow.
 *
 * The shadow is an instance that lives within one recovery, and starts from the volume and the
 * journal. It has two uses:
 *
 *  - It serves a call that has panicked twice, and leaves its changes for the successor to redo.
 *  - It takes a checkpoint as it starts, if instances panic as they redo or store the journal's
 *    changes. It may write to the device only then.
 */

#include <linux/cred.h>

#include "wappa.h"

/* The shadow knows nothing of reservations and cached data, and cannot commit. */
bool wappa_suits_shadow(enum wappa_op op)
{
	return (op >= WAPPA_LOOKUP && op <= WAPPA_REMOVEXATTR) || op == WAPPA_OPEN;
}

/* For the first panic of an instance, under the mount's lock. A worker has no @attempts. */
void wappa_consider_shadow(struct wappa_instance *instance, struct wappa_attempts *attempts)
{
	struct wappa_mount *mount = instance->mount;
	bool follows_worker = mount->has_worker_panicked;

	mount->has_worker_panicked = !attempts;
	if (!instance->has_shadow)
		return;
	if (!attempts) {
		mount->needs_checkpoint = follows_worker;
	} else if (attempts->panics != WAPPA_MAX_PANICS - 1 || attempts->has_had_checkpoint) {
		return;
	} else if (attempts->shadow_call) {
		attempts->shadow_call->cred = current_cred();
		mount->shadow_call = attempts->shadow_call;
	} else {
		/* It may have died of what it had to commit, so it gets one more attempt. */
		mount->needs_checkpoint = true;
		attempts->has_had_checkpoint = true;
		attempts->panics--;
	}
}

/* For a later panic of that instance. A recovery helps only one call, so this one tries again. */
void wappa_defer_shadow(struct wappa_instance *instance, struct wappa_attempts *attempts)
{
	if (instance->has_shadow && attempts && attempts->panics == WAPPA_MAX_PANICS - 1)
		attempts->panics--;
}

/* For a call that has been cut short. Returns whether the shadow has served it. */
bool wappa_await_shadow(struct wappa_shadow_call *call)
{
	if (!call->cred)
		return false;
	wait_for_completion(&call->ended);
	call->cred = NULL;
	return call->is_served;
}

static int start(struct wappa_instance *shadow, char *message)
{
	struct wappa_mount *mount = shadow->mount;
	struct wappa_recoverable_start start = { .offer.is_resuming = WAPPA_AS_SHADOW };
	int err;

	if (mount->needs_checkpoint)
		start.offer.is_resuming |= WAPPA_NEEDS_CHECKPOINT;
	wappa_describe_recovery(mount, &start, message);
	err = wappa_call_instance(shadow, WAPPA_INIT, 0, &start);
	shadow->rust = start.start.instance;
	return err;
}

static void serve(struct wappa_instance *shadow, struct wappa_shadow_call *call)
{
	const struct cred *own = override_creds(call->cred);

	call->request->instance = shadow->rust;
	call->result = wappa_run(shadow, WAPPA_CONTROL, shadow->provider->entry, call->request);
	revert_creds(own);
	call->is_served = !shadow->ended;
}

/* The gate is held and drained, and @shadow is a new instance. */
void wappa_run_shadow(struct wappa_instance *shadow, char *message)
{
	struct wappa_mount *mount = shadow->mount;
	struct wappa_shadow_call *call = mount->shadow_call;
	int err;

	shadow->is_shadow = true;
	err = start(shadow, message);
	mount->needs_checkpoint = false;
	if (err)
		wappa_complain(mount, "error %d while starting the shadow: %s", -err, message);
	else if (call && !call->is_served)
		serve(shadow, call);
}

/* Lets the caller go on, once a successor has the shadow's changes or the mount has failed. */
void wappa_end_shadow_call(struct wappa_mount *mount)
{
	struct wappa_shadow_call *call = mount->shadow_call;

	if (!call)
		return;
	mount->shadow_call = NULL;
	call->is_served &= !wappa_has_failed(mount);
	complete(&call->ended);
}
