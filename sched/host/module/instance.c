// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * The registered policy modules, and the creation and replacement of their instances. All of it
 * runs under wappa_control_lock.
 */

#include "host.h"

#include <linux/cpu.h>
#include <linux/slab.h>

struct provider {
	struct list_head link;
	struct module *module;
	long (*call)(void *request);
};

DECLARE_BITMAP(wappa_online, WAPPA_MAX_CPUS) __read_mostly;

static LIST_HEAD(providers);
/* The topology that new instances get. */
static struct wappa_place places[WAPPA_MAX_CPUS];
static size_t place_count;

/* Also writes the topology's CPUs to `cpus`. */
int wappa_read_topology(unsigned long *cpus, char *reply)
{
	unsigned int cpu;

	guard(cpus_read_lock)();
	if (cpumask_last(cpu_online_mask) >= WAPPA_MAX_CPUS)
		return wappa_refuse(reply, -E2BIG, "a policy can have at most %d CPUs",
				    WAPPA_MAX_CPUS);
	bitmap_zero(cpus, WAPPA_MAX_CPUS);
	place_count = 0;
	for_each_online_cpu(cpu) {
		__set_bit(cpu, cpus);
		places[place_count++] = (struct wappa_place){
			.cpu = cpu,
			.core = cpumask_first(topology_sibling_cpumask(cpu)),
			.cache = cpu_data(cpu).topo.llc_id,
			.node = cpu_to_node(cpu),
		};
	}
	return 0;
}

int wappa_sched_register(u32 abi_version, void *module, long (*call)(void *request))
{
	struct provider *provider;

	if (abi_version != WAPPA_SCHED_ABI_VERSION)
		return -EPROTO;
	provider = kmalloc(sizeof(*provider), GFP_KERNEL);
	if (!provider)
		return -ENOMEM;
	*provider = (struct provider){ .module = module, .call = call };
	guard(mutex)(&wappa_control_lock);
	list_add(&provider->link, &providers);
	return 0;
}
EXPORT_SYMBOL_GPL(wappa_sched_register);

static struct provider *find_provider(const char *module)
{
	struct provider *provider;

	list_for_each_entry(provider, &providers, link)
		if (!strcmp(provider->module->name, module))
			return provider;
	return NULL;
}

void wappa_sched_unregister(void *module)
{
	guard(mutex)(&wappa_control_lock);
	struct provider *provider = find_provider(((struct module *)module)->name);

	list_del(&provider->link);
	kfree(provider);
}
EXPORT_SYMBOL_GPL(wappa_sched_unregister);

/* No destructor runs: all that an instance has is in its heap. */
void wappa_destroy_instance(struct wappa_instance *instance)
{
	/*
	 * A CPU that is checking for a deadlock may still be reading one of this instance's locks.
	 */
	if (instance->has_failed)
		synchronize_rcu();
	if (instance->heap)
		wappa_heap_destroy(instance->heap);
	module_put(instance->module);
	kfree(instance);
}

/* Makes one management call to an instance. The caller holds this CPU's gate. */
static int step(struct wappa_instance *instance, enum wappa_op op, char *reply)
{
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);

	if (wappa_call(cpu, instance, op) == WAPPA_DONE)
		return 0;
	cpu->text_len = 0;
	return wappa_refuse(reply, -EINVAL, "%s", cpu->text);
}

static int init_instance(struct wappa_instance *instance, const char *options, char *reply)
{
	guard(irq)();
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);
	struct wappa_request *request = &cpu->request;
	int error;

	guard(wappa_gate)(cpu);
	request->places = (struct wappa_bytes){ places, place_count };
	request->options = (struct wappa_bytes){ options, strlen(options) };
	error = step(instance, WAPPA_INIT, reply);
	if (error)
		return error;
	instance->rust = request->instance;
	wappa_copy_line(instance->name, WAPPA_NAME_BYTES, request->name.data, request->name.len);
	wappa_copy_line(instance->version, WAPPA_NAME_BYTES, request->version.data,
			request->version.len);
	return 0;
}

struct wappa_instance *wappa_create_instance(const char *module, const char *options, char *reply)
{
	struct provider *provider = find_provider(module);
	struct wappa_instance *instance;
	int error;

	if (!provider || !try_module_get(provider->module))
		return ERR_PTR(wappa_refuse(reply, -ENOENT, "the module %s is not a scheduler",
					    module));
	instance = kzalloc(sizeof(*instance), GFP_KERNEL);
	if (!instance) {
		module_put(provider->module);
		return ERR_PTR(-ENOMEM);
	}
	instance->module = provider->module;
	instance->call = provider->call;
	instance->heap = wappa_heap_create();
	error = instance->heap ? init_instance(instance, options, reply) : -ENOMEM;
	if (!error)
		return instance;
	wappa_destroy_instance(instance);
	return ERR_PTR(error);
}

static void close_all_gates(void)
{
	for (int cpu = nr_cpu_ids - 1; cpu >= 0; cpu--)
		if (cpu_possible(cpu))
			wappa_close_gate(per_cpu_ptr(&wappa_cpus, cpu));
}

static void open_all_gates(void)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu)
		wappa_open_gate(per_cpu_ptr(&wappa_cpus, cpu));
}

static void switch_to_instance(struct wappa_instance *instance)
{
	unsigned int cpu;

	for_each_possible_cpu(cpu)
		per_cpu(wappa_cpus, cpu).instance = wappa_is_in_topology(cpu) ? instance : NULL;
}

/*
 * Puts an instance in charge that takes over no state, with the topology that it was created with,
 * and tells it of every task. If it fails in that, it fails as the running policy.
 */
void wappa_begin(struct wappa_instance *instance)
{
	unsigned int cpu;

	guard(irq)();
	close_all_gates();
	bitmap_zero(wappa_online, WAPPA_MAX_CPUS);
	for (size_t at = 0; at < place_count; at++)
		__set_bit(places[at].cpu, wappa_online);
	for_each_possible_cpu(cpu)
		per_cpu(wappa_cpus, cpu).request.cpu =
			wappa_is_in_topology(cpu) ? cpu : WAPPA_BOOT_CPU;
	switch_to_instance(instance);
	wappa_call(this_cpu_ptr(&wappa_cpus), instance, WAPPA_BEGIN);
	wappa_introduce_tasks(instance);
	open_all_gates();
}

/*
 * Makes one call that moves a batch of tasks, while the other CPUs schedule. Returns -EAGAIN if
 * there is no batch or the policy refuses it.
 */
static int move_batch(struct wappa_instance *instance, enum wappa_op op)
{
	guard(irq)();
	struct wappa_cpu *cpu = this_cpu_ptr(&wappa_cpus);
	long answer;

	guard(wappa_gate)(cpu);
	answer = READ_ONCE(instance->has_failed) ? -EIO : wappa_call(cpu, instance, op);
	return answer == WAPPA_REFUSED ? -EAGAIN : answer;
}

static int move_tasks_early(struct wappa_instance *old, struct wappa_instance *new,
			    unsigned int most_batches, char *reply)
{
	int error = 0;

	while (!error && most_batches-- && !move_batch(old, WAPPA_HAND_OVER_EARLY))
		error = move_batch(new, WAPPA_TAKE_OVER_EARLY);
	return new->has_failed ? wappa_refuse(reply, -EINVAL, "%s", new->failure) : error;
}

/* A CPU may have gone idle while the tasks that it could run were between the versions. */
static void wake_idle_cpus(void)
{
	unsigned int cpu;

	guard(irq)();
	this_cpu_write(wappa_cpus.is_outside_schedule, true);
	for_each_set_bit(cpu, wappa_online, WAPPA_MAX_CPUS)
		wappa_sched_reschedule(cpu, false);
}

/* Stops all scheduling, and returns for how many nanoseconds. On failure `old` has only been read. */
static s64 pause_and_switch(struct wappa_instance *old, struct wappa_instance *new, char *reply)
{
	int error;
	u64 began;

	guard(irq)();
	began = ktime_get_ns();
	close_all_gates();
	if (old->has_failed)
		error = wappa_refuse(reply, -EIO, "the running version has just failed");
	else
		error = step(old, WAPPA_HAND_OVER, reply) ?: step(new, WAPPA_TAKE_OVER, reply);
	if (!error)
		switch_to_instance(new);
	open_all_gates();
	return error ?: (s64)(ktime_get_ns() - began);
}

/*
 * Upgrades `old` to `new`, and replies with the times. On failure `old` carries on with all its
 * tasks. -EAGAIN means that `new` takes no tasks early.
 */
int wappa_replace(struct wappa_instance *old, struct wappa_instance *new, bool may_begin_early,
		  char *reply)
{
	/* Tasks that keep waking must not put the pause off for ever. */
	unsigned int most_batches = may_begin_early ? wappa_task_count() : 0;
	u64 began;
	s64 pause_ns;

	/* A task cannot run while it is between the versions, so we must not wait for a CPU. */
	guard(preempt)();
	began = ktime_get_ns();
	pause_ns = move_tasks_early(old, new, most_batches, reply) ?:
		   pause_and_switch(old, new, reply);
	if (pause_ns >= 0)
		snprintf(reply, WAPPA_TEXT_BYTES, "%lld %lld", pause_ns, ktime_get_ns() - began);
	else
		while (!move_batch(old, WAPPA_TAKE_BACK))
			;
	wake_idle_cpus();
	return min(pause_ns, 0);
}

/* When this returns, no CPU calls the policy any more. */
void wappa_end(void)
{
	guard(irq)();
	close_all_gates();
	switch_to_instance(NULL);
	open_all_gates();
}
