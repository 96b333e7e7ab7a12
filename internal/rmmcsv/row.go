// Package rmmcsv writes and parses the rows of RMM's allocation log.
package rmmcsv

import (
	"math"
	"strconv"
	"time"
)

// Header is the first line of a log.
const Header = "Thread,Time,Action,Pointer,Size,Stream\n"

// NilStream stands for host order in the Stream column. Zero cannot: it is the default stream's handle.
const NilStream uint64 = math.MaxUint64

// Day is the period of the Time column, which has no date.
const Day = 24 * time.Hour

// Action is what a row records.
type Action uint8

// The actions of a log.
const (
	Allocate Action = iota
	Free
	Failure
)

var actionNames = [...]string{Allocate: "allocate", Free: "free", Failure: "allocate failure"}

// Row is one line of a log.
type Row struct {
	Time    time.Duration // since midnight; see TimeOfDay
	Action  Action
	Pointer uint64
	Size    int64
	Stream  uint64
}

// TimeOfDay returns what a clock in t's zone shows.
func TimeOfDay(t time.Time) time.Duration {
	h, m, s := t.Clock()
	return time.Duration((h*60+m)*60+s)*time.Second + time.Duration(t.Nanosecond())
}

// Append appends r and a newline to dst.
//
// Two choices suit RMM's replay benchmark. Thread is always 0, since it starts an OS thread for each value.
// Stream is in hex, since it refuses decimal values above 2.
func Append(dst []byte, r Row) []byte {
	dst = time.Time{}.Add(r.Time).AppendFormat(append(dst, "0,"...), "15:04:05.000000")
	dst = append(append(dst, ','), actionNames[r.Action]...)
	dst = strconv.AppendUint(append(dst, ",0x"...), r.Pointer, 16)
	dst = strconv.AppendInt(append(dst, ','), r.Size, 10)
	dst = strconv.AppendUint(append(dst, ",0x"...), r.Stream, 16)
	return append(dst, '\n')
}
