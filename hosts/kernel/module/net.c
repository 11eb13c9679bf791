// SPDX-License-Identifier: MIT OR GPL-2.0-only
/*
 * TCP sockets for Rust.
 *
 * A socket is its instance's, and is closed with it at the latest. Nothing here waits inside the
 * network stack. Rust tries a call, and if that would block it sleeps as it does for a lock, on a
 * word that counts the socket's events. So a panic wakes it like any other sleeper.
 */

#include <linux/in6.h>
#include <linux/module.h>
#include <linux/tcp.h>
#include <net/sock.h>

#include "wappa.h"

struct wappa_socket {
	struct list_head link;
	struct wappa_instance *instance;
	struct socket *sock;
	struct wait_queue_entry watcher;
	u32 events;			/* changes under the lock of the socket's queue */
};

union inet_address {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct sockaddr_storage room;
};

/* This may run in an interrupt. */
static int note_event(struct wait_queue_entry *watcher, unsigned int mode, int flags, void *key)
{
	struct wappa_socket *socket = container_of(watcher, struct wappa_socket, watcher);

	WRITE_ONCE(socket->events, socket->events + 1);
	wappa_wake_on(socket->instance->mount, &socket->events, true);
	return 0;
}

/* This takes over @sock, even if it fails. */
static int adopt(struct socket *sock, struct wappa_socket **result)
{
	struct wappa_instance *instance = wappa_current_frame()->instance;
	struct wappa_socket *socket = kmalloc(sizeof(*socket), GFP_NOFS);

	if (!socket) {
		sock_release(sock);
		return -ENOMEM;
	}
	/* Writeback sends too, and may be reclaiming for a send of the same thread. */
	sock->sk->sk_allocation = GFP_NOFS;
	sock->sk->sk_use_task_frag = false;
	*socket = (struct wappa_socket){ .instance = instance, .sock = sock };
	init_waitqueue_func_entry(&socket->watcher, note_event);
	add_wait_queue(&sock->wq.wait, &socket->watcher);
	scoped_guard(spinlock, &instance->mount->lock)
		list_add(&socket->link, &instance->sockets);
	*result = socket;
	return 0;
}

int wappa_socket_new(bool is_v6, struct wappa_socket **result)
{
	struct net *net = wappa_current_frame()->mount->net;
	struct socket *sock;
	int err = sock_create_kern(net, is_v6 ? AF_INET6 : AF_INET, SOCK_STREAM, IPPROTO_TCP, &sock);

	if (err)
		return err;
	/* A connection lingers after it is closed, and may outlast the mount's hold on @net. */
	sk_net_refcnt_upgrade(sock->sk);
	return adopt(sock, result);
}
EXPORT_SYMBOL_GPL(wappa_socket_new);

int wappa_socket_accept(struct wappa_socket *socket, struct wappa_socket **result)
{
	struct socket *sock;

	return kernel_accept(socket->sock, &sock, O_NONBLOCK) ?: adopt(sock, result);
}
EXPORT_SYMBOL_GPL(wappa_socket_accept);

void wappa_socket_close(struct wappa_socket *socket)
{
	scoped_guard(spinlock, &socket->instance->mount->lock)
		list_del(&socket->link);
	remove_wait_queue(&socket->sock->wq.wait, &socket->watcher);
	sock_release(socket->sock);
	kfree(socket);
}
EXPORT_SYMBOL_GPL(wappa_socket_close);

/* None of the instance's code can run any more, so nobody else changes the list. */
void wappa_close_sockets(struct wappa_instance *instance)
{
	while (!list_empty(&instance->sockets))
		wappa_socket_close(list_first_entry(&instance->sockets, struct wappa_socket, link));
}

/* Returns the length of the result. */
static int to_inet(const struct wappa_address *address, union inet_address *inet)
{
	if (!address->is_v6) {
		inet->v4 = (struct sockaddr_in){ .sin_family = AF_INET, .sin_port = htons(address->port) };
		memcpy(&inet->v4.sin_addr, address->ip, sizeof(inet->v4.sin_addr));
		return sizeof(inet->v4);
	}
	inet->v6 = (struct sockaddr_in6){
		.sin6_family = AF_INET6, .sin6_port = htons(address->port),
		.sin6_scope_id = address->scope,
	};
	memcpy(&inet->v6.sin6_addr, address->ip, sizeof(inet->v6.sin6_addr));
	return sizeof(inet->v6);
}

int wappa_socket_address(struct wappa_socket *socket, bool of_peer, struct wappa_address *result)
{
	union inet_address inet;
	int len = of_peer ? kernel_getpeername(socket->sock, &inet.any) :
			    kernel_getsockname(socket->sock, &inet.any);

	if (len < 0)
		return len;
	result->is_v6 = inet.any.sa_family == AF_INET6;
	if (result->is_v6) {
		memcpy(result->ip, &inet.v6.sin6_addr, sizeof(inet.v6.sin6_addr));
		result->port = ntohs(inet.v6.sin6_port);
		result->scope = inet.v6.sin6_scope_id;
	} else {
		memcpy(result->ip, &inet.v4.sin_addr, sizeof(inet.v4.sin_addr));
		result->port = ntohs(inet.v4.sin_port);
	}
	return 0;
}
EXPORT_SYMBOL_GPL(wappa_socket_address);

int wappa_socket_connect(struct wappa_socket *socket, const struct wappa_address *address)
{
	union inet_address inet;
	int len = to_inet(address, &inet);

	return kernel_connect(socket->sock, (compat_sockaddr_t *)&inet, len, O_NONBLOCK);
}
EXPORT_SYMBOL_GPL(wappa_socket_connect);

int wappa_socket_listen(struct wappa_socket *socket, const struct wappa_address *address,
			u32 backlog)
{
	union inet_address inet;
	int len = to_inet(address, &inet);

	sock_set_reuseaddr(socket->sock->sk);
	return kernel_bind(socket->sock, (compat_sockaddr_t *)&inet, len) ?:
	       kernel_listen(socket->sock, backlog);
}
EXPORT_SYMBOL_GPL(wappa_socket_listen);

long wappa_socket_receive(struct wappa_socket *socket, void *data, size_t len)
{
	struct kvec buffer = { data, min_t(size_t, len, MAX_RW_COUNT) };
	struct msghdr message = {};

	return kernel_recvmsg(socket->sock, &message, &buffer, 1, buffer.iov_len, MSG_DONTWAIT);
}
EXPORT_SYMBOL_GPL(wappa_socket_receive);

long wappa_socket_send(struct wappa_socket *socket, const void *data, size_t len)
{
	struct kvec buffer = { (void *)data, min_t(size_t, len, MAX_RW_COUNT) };
	struct msghdr message = { .msg_flags = MSG_DONTWAIT | MSG_NOSIGNAL };

	return kernel_sendmsg(socket->sock, &message, &buffer, 1, buffer.iov_len);
}
EXPORT_SYMBOL_GPL(wappa_socket_send);

/* If this returns false, the instance is over and the caller must escape. */
bool wappa_socket_wait(struct wappa_socket *socket, bool to_write, u64 timeout_ns)
{
	__poll_t wanted = (to_write ? EPOLLOUT : EPOLLIN) | EPOLLERR | EPOLLHUP;
	u32 seen = smp_load_acquire(&socket->events); /* before the socket's state */

	wappa_begin_outside(socket->instance->mount);
	/* A quiet peer is neither load nor a hung task. */
	if (!(socket->sock->ops->poll(NULL, socket->sock, NULL) & wanted))
		wappa_sleep_on(socket->instance, &socket->events, seen, timeout_ns, TASK_IDLE);
	wappa_end_outside(socket->instance->mount);
	return !wappa_is_over(socket->instance);
}
EXPORT_SYMBOL_GPL(wappa_socket_wait);

int wappa_socket_set_nodelay(struct wappa_socket *socket, bool nodelay)
{
	int value = nodelay;

	return socket->sock->ops->setsockopt(socket->sock, SOL_TCP, TCP_NODELAY,
					     KERNEL_SOCKPTR(&value), sizeof(value));
}
EXPORT_SYMBOL_GPL(wappa_socket_set_nodelay);

int wappa_socket_shutdown(struct wappa_socket *socket, bool reading, bool writing)
{
	return kernel_sock_shutdown(socket->sock, !writing ? SHUT_RD : reading ? SHUT_RDWR : SHUT_WR);
}
EXPORT_SYMBOL_GPL(wappa_socket_shutdown);
