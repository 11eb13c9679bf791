// Goroutines make raw calls on their small stacks, beside C's calls on the same files.
package main

// #include <unistd.h>
import "C"

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"unsafe"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func main() {
	var workers sync.WaitGroup
	for worker := 0; worker < 16; worker++ {
		workers.Add(1)
		go func(name string) {
			defer workers.Done()
			// Its thread ends with it.
			runtime.LockOSThread()
			for round := 0; round < 200; round++ {
				file, text := must(os.Create(name+".new")), []byte(name)
				must(file.Write(text))
				C.write(C.int(file.Fd()), unsafe.Pointer(&text[0]), 1)
				must(0, file.Close())
				must(0, os.Rename(name+".new", name))
				if round%20 == 0 {
					runtime.GC()
				}
			}
		}(fmt.Sprint("file", worker))
	}
	workers.Wait()
	for _, entry := range must(os.ReadDir(".")) {
		fmt.Printf("%s %s\n", must(os.ReadFile(entry.Name())), must(exec.Command("wc", "-c", entry.Name()).Output()))
	}
	defer func() { fmt.Println(recover()) }()
	var none *os.ProcAttr
	fmt.Println(none.Dir)
}
