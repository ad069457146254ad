fn main() -> std::process::ExitCode {
    ironband_x::main()
}
