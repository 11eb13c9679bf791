# load.pl DIR STATE: changes files and checks them until STATE.stop exists, with one file open all
# the while. STATE grows by a byte in each round.
use strict;
use warnings;

my ($dir, $state) = @ARGV;
open(my $log, '+>', "$dir/log") or die "$dir/log: $!";
open(my $progress, '>', $state) or die "$state: $!";
my $round = 0;
until (-e "$state.stop") {
    my ($data, $name) = (pack('N', $round) x 5000, "$dir/file" . $round % 8);
    open(my $file, '+>', "$dir/new") or die "$dir/new: $!";
    syswrite($file, $data) == length($data) or die "$dir/new: $!";
    rename("$dir/new", $name) && close($file) && open($file, '<', $name) or die "$name: $!";
    sysread($file, my $found, 1 << 16) // die "$name: $!";
    $found eq $data or die "$name is wrong in round $round";
    syswrite($log, pack('N', $round++)) == 4 && syswrite($progress, '.') or die "$dir/log: $!";
}
sysseek($log, 0, 0) && sysread($log, my $found, 4 * $round + 1) or die "$dir/log: $!";
$found eq pack('N*', 0 .. $round - 1) or die "$dir/log is wrong";
print "$dir: $round rounds\n";
