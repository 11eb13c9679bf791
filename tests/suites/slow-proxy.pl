# slow-proxy.pl PORT SERVER_PORT: an HTTP proxy on loopback that can delay a request. Files in the
# working directory control it.
#
# The first request whose line matches the pattern in `hold` renames that file to `held`. It goes on
# when `release` exists, whether or not its client still does, and its status is put into `answer`.
use strict;
use warnings;
use IO::Socket::INET;

my ($port, $server_port) = @ARGV;
my $listener = IO::Socket::INET->new(Listen => 64, LocalAddr => "127.0.0.1:$port") or die $@;
my $parent = $$;
@SIG{qw(CHLD PIPE)} = qw(IGNORE IGNORE);
open my $sign, ">", "listening" or die $!;

sub is_to_be_held {
    open my $file, "<", "hold" or return;
    chomp(my $pattern = <$file>);
    return $_[0] =~ /$pattern/ && rename "hold", "held";
}

sub serve {
    my ($client) = @_;
    my $head = do { local $/ = "\r\n\r\n"; <$client> } // return;
    read $client, my $body, ($head =~ /^content-length: *(\d+)/mi ? $1 : 0);
    my $is_held = is_to_be_held($head);
    while ($is_held && !-e "release") {
        kill 0, $parent or return;
        select undef, undef, undef, 0.02;
    }
    my $server = IO::Socket::INET->new("127.0.0.1:$server_port") or die $@;
    print $server $head =~ s/\r\n/\r\nconnection: close\r\n/r, $body;
    # The server does not always close the connection, so nothing may wait for that.
    while (sysread $server, my $bytes, 1 << 16) {
        print $client $bytes;
        next unless $is_held;
        open my $file, ">", "answer" or die $!;
        print $file $bytes =~ /^\S+ (\d+)/;
        last;
    }
}

while (1) {
    my $client = $listener->accept or next;
    next if fork;
    serve $client;
    exit;
}
